"""The sources that a text cites, as lines of a list."""

from collections.abc import Iterable
from typing import NamedTuple
from urllib.parse import urlsplit

from perdure import Citation
from perdure.extending import name_of, sources_of, web_url


class Source(NamedTuple):
    name: str
    link: str | None
    place: str
    """A link's host, since a title can claim anything; or an address that may not be a link."""
    quotes: list[str]


def sources(citations: Iterable[Citation] | None) -> list[Source]:
    return list(map(_source, sources_of(citations or ()).values()))


def _source(citations: list[Citation]) -> Source:
    first = citations[0]
    link = web_url(first.url)
    place = (urlsplit(link).hostname if link else first.url) if first.title else None
    quotes = dict.fromkeys(cited.quote for cited in citations if cited.quote)
    return Source(name_of(first), link, place or "", list(quotes))
