"""Reasoning that a model writes into its text, between tags such as `<think>`."""

from collections.abc import Iterator
from dataclasses import replace
from enum import Enum, auto

from perdure.core.messages import Usage
from perdure.core.turns.chunks import ModelChunk, TextChunk, ThinkingChunk

_TAGS = {f"<{name}>": f"</{name}>" for name in ("think", "thinking", "thought")}
_KEY = "tagged"


class _Place(Enum):
    BEFORE_TEXT = auto()
    IN_TAGS = auto()
    AFTER_TAGS = auto()
    IN_TEXT = auto()


class ThinkTags:
    """Turns tagged reasoning into thinking, where it opens a turn. Anywhere else a tag is text.

    A tag may be split across chunks, so text is held back for as long as it could be part of one.
    """

    def __init__(self) -> None:
        self._place = _Place.BEFORE_TEXT
        self._held = TextChunk("")
        self._blank: list[str] = []
        """Spaces that open the turn. They are kept apart, or each would be read again and again."""
        self._closing_tag = ""

    def feed(self, chunk: ModelChunk) -> Iterator[ModelChunk]:
        if self._place is _Place.IN_TEXT:
            yield chunk
        elif isinstance(chunk, TextChunk):
            yield from self._read(self._held.text + chunk.text, chunk)
        else:
            if not isinstance(chunk, ThinkingChunk | Usage):
                yield from self.flush()
            yield chunk

    def flush(self) -> Iterator[ModelChunk]:
        """What is held back, now that no more of a tag can come."""
        held, self._held = self._held, TextChunk("")
        if self._blank:
            held, self._blank = replace(held, text="".join(self._blank) + held.text), []
        if self._place is _Place.IN_TAGS:
            yield ThinkingChunk(held.text, _KEY)
        elif held.text or held.extras or held.citations:
            yield held

    def _read(self, text: str, chunk: TextChunk) -> Iterator[ModelChunk]:
        if self._place is _Place.BEFORE_TEXT:
            head = text.lstrip()
            self._blank.append(text[: len(text) - len(head)])
            text = head
            if tag := next(filter(head.startswith, _TAGS), None):
                self._blank.clear()
                self._place, self._closing_tag, text = _Place.IN_TAGS, _TAGS[tag], head[len(tag) :]
            elif not any(tag.startswith(head) for tag in _TAGS):
                self._place = _Place.IN_TEXT
        if self._place is _Place.IN_TAGS:
            thinking, is_closed, text = text.partition(self._closing_tag)
            if is_closed:
                self._place = _Place.AFTER_TAGS
            elif (at := thinking.rfind("<")) >= 0 and self._closing_tag.startswith(thinking[at:]):
                thinking, text = thinking[:at], thinking[at:]
            yield ThinkingChunk(thinking, _KEY)
        if self._place is _Place.AFTER_TAGS and (text := text.lstrip()):
            self._place = _Place.IN_TEXT
        extras, cited = chunk.extras or self._held.extras, (*self._held.citations, *chunk.citations)
        self._held = replace(chunk, text=text, extras=extras, citations=cited)
        if self._place is _Place.IN_TEXT:
            yield from self.flush()
