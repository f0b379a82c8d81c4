"""Work that outlives the attempt that began it.

Temporal gives an attempt up when its worker is slow or out of reach, not only when it is dead.
Cancelling a tool then would turn a healthy call into an unknown outcome. So the work goes on for a
while, and the next attempt takes it over if it comes to the same worker.
"""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Hashable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from perdure.core.errors import PerdureError

_PATIENCE, _CHECK_INTERVAL = 30.0, 0.5


@dataclass
class _Work:
    task: asyncio.Task[Any]
    attempts: int = 0
    watcher: asyncio.Task[None] | None = None


class Survivors:
    def __init__(self) -> None:
        self._work: dict[Hashable, _Work] = {}

    async def run(
        self,
        key: Hashable,
        begin: Callable[[], Coroutine[Any, Any, Any]],
        must_stop: Callable[..., Awaitable[bool]],
    ) -> Any:
        """Await the work under `key`, beginning it unless it is under way."""
        if (work := self._work.get(key)) is None or work.task.done():
            work = self._work[key] = _Work(asyncio.create_task(begin()))
            work.task.add_done_callback(lambda task: self._forget(key, task))
        work.attempts += 1
        if work.watcher:
            work.watcher.cancel()
        try:
            await asyncio.wait([work.task])
        except asyncio.CancelledError:
            if not await must_stop(or_run_is_gone=False):
                if work.attempts == 1 and not work.task.done():
                    work.watcher = asyncio.create_task(_monitor(work.task, must_stop))
                raise
            work.task.cancel()
            await asyncio.wait([work.task])
        finally:
            work.attempts -= 1
        return work.task.result()

    async def aclose(self) -> None:
        tasks = [work.task for work in self._work.values()]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    def _forget(self, key: Hashable, task: asyncio.Task[Any]) -> None:
        if not task.cancelled():
            task.exception()  # if no attempt is there to raise it, the next one begins anew
        if (work := self._work.get(key)) and work.task is task:
            del self._work[key]
            if work.watcher:
                work.watcher.cancel()


async def _monitor(task: asyncio.Task[Any], must_stop: Callable[..., Awaitable[bool]]) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(_PATIENCE):
            while True:
                with suppress(PerdureError):
                    if await must_stop(or_run_is_gone=True):
                        break
                await asyncio.sleep(_CHECK_INTERVAL)
    task.cancel()
