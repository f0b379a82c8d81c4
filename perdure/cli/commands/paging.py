"""What the commands that list things share: fetching, paging and tables."""

from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from typing import TypeVar

from perdure.cli.process.clients import NoStore, reading
from perdure.cli.terminal.screen import err, out
from perdure.client import Client
from perdure.core.base_record import Json, Record
from perdure.core.records.lists import Page

T = TypeVar("T")
R = TypeVar("R", bound=Record)


def is_narrowed(query: Json) -> bool:
    return any(value not in (None, {}, "0") for name, value in query.items() if name != "limit")


def show_page(found: list[R], as_json: bool, show: Callable[[list[R]], None]) -> None:
    if as_json:
        out.json([one.model_dump() for one in found])
    else:
        show(found)
    if isinstance(found, Page) and found.next:
        err.say(f"There are more: add --offset {found.next}", style="dim")


def show_table(rows: list[dict[str, str]]) -> None:
    """A column with nothing in it is left out."""
    if rows:
        heads = [head for head in rows[0] if any(row[head] for row in rows)]
        out.table(heads, ([row[head] or "-" for head in heads] for row in rows))


async def fetch(
    read: Callable[[Client], Awaitable[list[T]]],
    if_empty: str,
    connect: Callable[[], AbstractAsyncContextManager[Client]] = reading,
) -> list[T]:
    """Where there is no store, there is nothing to list, and that is no error."""
    try:
        async with connect() as client:
            if items := await read(client):
                return items
        err.say(if_empty)
    except NoStore as absence:
        err.say(str(absence))
    return []
