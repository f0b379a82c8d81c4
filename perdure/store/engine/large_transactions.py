"""Noticing that a transaction on the event loop has turned out to be large.

Its caller often cannot know: the next turn may read one line, or an image of 20 MB. So the
documents that it encodes and decodes are counted. Past an allowance it is rolled back and run again
on a thread, which is safe because every transaction may run twice.
"""

from collections.abc import Callable
from contextvars import ContextVar
from typing import TypeVar

T = TypeVar("T")
_CHARACTERS = 2_000_000
# A document costs about as much to validate and to write as this much text does.
_CHARACTERS_PER_DOCUMENT = 1000
_left: ContextVar[int | None] = ContextVar("left", default=None)


class TooLargeForTheLoop(Exception):
    pass


def within_allowance(transact: Callable[[], T]) -> T:
    token = _left.set(_CHARACTERS)
    try:
        return transact()
    finally:
        _left.reset(token)


def count_document(text: str) -> str:
    if (left := _left.get()) is not None:
        _left.set(left := left - len(text) - _CHARACTERS_PER_DOCUMENT)
        if left < 0:
            raise TooLargeForTheLoop
    return text
