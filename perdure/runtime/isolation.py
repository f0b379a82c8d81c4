"""Running a step apart from others, when it may be what keeps killing its worker.

Every step that ran beside such a one is a suspect too. Run singly, hundreds of them would take very
long. So they first run in small groups, and only the group that dies again runs one at a time.
"""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager, suppress

_GROUP_SIZE = 16
# Without these bounds one slow step would hold up every reply on the worker. They are how long a
# step that runs alone waits for others to finish, and for how long a suspect keeps its place.
_IDLE_TIMEOUT, _LONGEST_TURN = 5.0, 60.0


class Isolation:
    def __init__(self) -> None:
        self._group, self._turn = asyncio.Semaphore(_GROUP_SIZE), asyncio.Semaphore(1)
        self._running = 0
        self._is_open, self._is_idle = asyncio.Event(), asyncio.Event()
        self._is_open.set()
        self._is_idle.set()
        self._has_slow_steps = False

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
                self._has_slow_steps = False

    def in_small_group(self) -> AbstractAsyncContextManager[None]:
        return _taking_a_turn(self._group)

    @asynccontextmanager
    async def alone(self) -> AsyncIterator[None]:
        async with _taking_a_turn(self._turn):
            self._is_open.clear()
            reopen = asyncio.get_running_loop().call_later(2 * _IDLE_TIMEOUT, self._is_open.set)
            try:
                if not self._has_slow_steps:  # which the last suspect has waited for in vain
                    with suppress(TimeoutError):
                        await asyncio.wait_for(self._is_idle.wait(), _IDLE_TIMEOUT)
                    self._has_slow_steps = not self._is_idle.is_set()
                yield
            finally:
                reopen.cancel()
                self._is_open.set()


@asynccontextmanager
async def _taking_a_turn(places: asyncio.Semaphore) -> AsyncIterator[None]:
    await places.acquire()
    turn = asyncio.create_task(asyncio.sleep(_LONGEST_TURN))
    turn.add_done_callback(lambda _: places.release())
    try:
        yield
    finally:
        turn.cancel()
