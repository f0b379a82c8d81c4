"""Running a step apart from others, when it may be what keeps killing its worker."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress

# How long a suspect waits for other steps to finish, and how long it then keeps new ones out.
# Without a bound, one slow step would hold up every reply on the worker.
_PATIENCE = 5.0


class Isolation:
    """Suspects run strictly one at a time, so that none is blamed for the deaths of another."""

    def __init__(self) -> None:
        self._turn = asyncio.Lock()
        self._running = 0
        self._is_open, self._is_idle = asyncio.Event(), asyncio.Event()
        self._is_open.set()
        self._is_idle.set()

    async def until_open(self) -> None:
        await self._is_open.wait()

    @contextmanager
    def shared(self) -> Iterator[None]:
        self._running += 1
        self._is_idle.clear()
        try:
            yield
        finally:
            self._running -= 1
            if not self._running:
                self._is_idle.set()

    @asynccontextmanager
    async def alone(self) -> AsyncIterator[None]:
        async with self._turn:
            self._is_open.clear()
            reopen = asyncio.get_running_loop().call_later(2 * _PATIENCE, self._is_open.set)
            try:
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._is_idle.wait(), _PATIENCE)
                yield
            finally:
                reopen.cancel()
                self._is_open.set()
