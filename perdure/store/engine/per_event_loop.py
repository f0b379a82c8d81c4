"""One of something for each event loop, so that a client outlives an `asyncio.run`."""

import asyncio
from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")


class PerLoop(Generic[T]):
    """Locks, events and tasks belong to the loop that first used them, and hang in any other."""

    def __init__(self, make: Callable[[], T]) -> None:
        self._make = make
        self._by_loop: dict[asyncio.AbstractEventLoop, T] = {}

    def current(self) -> T:
        loop = asyncio.get_running_loop()
        if loop not in self._by_loop:
            for earlier in list(self._by_loop):
                if earlier.is_closed():
                    self._by_loop.pop(earlier, None)
            self._by_loop[loop] = self._make()
        return self._by_loop[loop]
