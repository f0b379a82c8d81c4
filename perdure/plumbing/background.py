"""Tasks that run for as long as a block does, and loops that must outlive their own faults."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterable, MutableMapping
from contextlib import asynccontextmanager
from typing import Any, TypeVar

from perdure.core.backoff import Backoff
from perdure.observability.log import log
from perdure.observability.redaction import describe, traceback_of

T = TypeVar("T")
_RESTARTS = Backoff(0.1, 30)
# A loop that has run this long since it last failed counts as healthy again.
_HEALTHY_SECONDS = 60.0
_detached: set[asyncio.Future[Any]] = set()


async def keep_running(
    name: str,
    loop: Callable[[], Awaitable[None]],
    failures: MutableMapping[str, str] | None = None,
) -> None:
    """Run a loop until it returns. Whenever it raises, log that and start it again.

    Args:
        failures: Has the loop's last error under its name, for as long as it is unhealthy.
    """
    failures, delays = {} if failures is None else failures, iter(_RESTARTS)
    while True:
        began = time.monotonic()
        recovery = asyncio.get_running_loop().call_later(_HEALTHY_SECONDS, failures.pop, name, None)
        try:
            return await loop()
        except Exception as raised:
            error = raised.exceptions[0] if isinstance(raised, ExceptionGroup) else raised
            failures[name] = describe(error)[:500]
            log().error(f"{name} failed, and starts again", traceback=traceback_of(error))
        finally:
            recovery.cancel()
        if time.monotonic() - began > _HEALTHY_SECONDS:
            delays = iter(_RESTARTS)
        await asyncio.sleep(next(delays))


@asynccontextmanager
async def in_background(work: Coroutine[Any, Any, None]) -> AsyncIterator[None]:
    task = asyncio.create_task(work)
    try:
        yield
    finally:
        task.cancel()
        await asyncio.wait([task])


async def first_of(*jobs: Awaitable[T]) -> T:
    """The outcome of the job that ends first, once the others are cancelled and have ended."""
    tasks = [asyncio.ensure_future(job) for job in jobs]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return min(done, key=tasks.index).result()
    finally:
        await cancel_all(tasks)


async def cancel_all(tasks: Iterable[asyncio.Future[Any] | None]) -> None:
    """Cancel the tasks that there are, and wait for them to end."""
    for task in (present := [task for task in tasks if task]):
        task.cancel()
    await asyncio.gather(*present, return_exceptions=True)


def detach(work: Awaitable[T]) -> asyncio.Future[T]:
    """Keep a task that nobody awaits alive, since the event loop holds its tasks only weakly."""
    _detached.add(task := asyncio.ensure_future(work))
    task.add_done_callback(_detached.discard)
    return task
