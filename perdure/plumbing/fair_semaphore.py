"""A semaphore at which keys take turns."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from weakref import WeakValueDictionary


class FairSemaphore:
    """Each key has a line of its own, and only the head of a line waits for a place.

    So whoever comes with a new key is behind at most one waiter of each other key.
    """

    def __init__(self, places: int) -> None:
        self._places = asyncio.Semaphore(places)
        self._lines: WeakValueDictionary[str | None, asyncio.Lock] = WeakValueDictionary()

    def locked(self) -> bool:
        return self._places.locked()

    @asynccontextmanager
    async def place(self, key: str | None) -> AsyncIterator[None]:
        async with self._lines.setdefault(key, asyncio.Lock()):
            await self._places.acquire()
        try:
            yield
        finally:
            self._places.release()
