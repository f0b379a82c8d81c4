"""Taking a step for this worker: once no live worker has it, and unless it keeps killing them."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress

from temporalio import activity

from perdure.core.backoff import Backoff
from perdure.core.errors import PerdureError, StoreError
from perdure.observability.log import log
from perdure.runtime.isolation import Isolation
from perdure.store import Store
from perdure.store.workers import attempts
from perdure.store.workers.attempts import FATAL_DEATHS, SUSPECT_DEATHS, Attempt, HeldBy

BlockedTimeout = Callable[[], Awaitable[float]]
"""Gives the seconds for which to wait for a worker that is alive, but whose loop is blocked."""
# The next step to begin usually comes sooner, and then its transaction releases the last one.
_RELEASE_DELAY = 0.05
_LOOKS = Backoff(0.04, 0.2)


class WorkerStopping(Exception):
    """This step is for another worker."""


class StepKillsWorkers(PerdureError):
    def __str__(self) -> str:
        return (
            f"{self.args[0]} was given up, since {FATAL_DEATHS} workers in a row were lost while "
            "they ran it. Look for what ends the process, such as a crash or too much memory."
        )


class StepOwnership:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._isolation = Isolation()
        self._finished: set[Attempt] = set()
        self._releasing: asyncio.Task[None] | None = None

    @asynccontextmanager
    async def owning(
        self, attempt: Attempt, blocked_timeout: BlockedTimeout | None
    ) -> AsyncIterator[int]:
        """Yields how many workers were lost while they ran the step."""
        try:
            await self._isolation.until_open()
            deaths = await self._take(attempt, blocked_timeout)
            if not SUSPECT_DEATHS <= deaths < FATAL_DEATHS:
                with self._isolation.shared():
                    yield deaths
                return
            log().warning("running a step apart from others", step=attempt.step.name, deaths=deaths)
            is_last_run = deaths + 1 == FATAL_DEATHS
            async with self._isolation.alone() if is_last_run else self._isolation.in_small_group():
                await self._store.write(attempts.count_run, attempt, deaths + 1)
                yield deaths
        finally:
            self._release_soon(attempt)

    def close(self) -> None:
        """The worker releases all its steps as it leaves."""
        if self._releasing:
            self._releasing.cancel()

    async def _take(self, attempt: Attempt, blocked_timeout: BlockedTimeout | None) -> int:
        """Temporal also retries a step whose worker is only slow, or out of its reach.

        Going ahead would then call a model twice, or make a healthy call's outcome unknown. So the
        new attempt waits for that worker, and finds what it has stored.
        """
        began, delays, force, is_logged = time.monotonic(), iter(_LOOKS), False, False
        while True:
            found = await self._try_to_take(attempt, force)
            if not isinstance(found, HeldBy):
                return found
            if activity.is_worker_shutdown():
                raise WorkerStopping
            waited = time.monotonic() - began
            force = found.is_blocked and waited >= (
                await blocked_timeout() if blocked_timeout else 0
            )
            if waited > 1 and not is_logged:
                log().info("waiting for the worker that runs this step", worker=found.identity)
                is_logged = True
            await asyncio.sleep(next(delays))

    async def _try_to_take(self, attempt: Attempt, force: bool) -> int | HeldBy:
        finished, self._finished = self._finished, set()
        taking = asyncio.create_task(self._store.write(attempts.take, attempt, finished, force))
        try:
            return await asyncio.shield(taking)
        except BaseException:
            # A transaction on a thread outlives a cancellation. If it committed after its release,
            # it would keep the step from every other worker, so it is released once it is over.
            taking.add_done_callback(lambda _: self._release_soon(attempt, *finished))
            raise

    def _release_soon(self, *finished: Attempt) -> None:
        self._finished.update(finished)
        if self._releasing is None or self._releasing.done():
            self._releasing = asyncio.create_task(self._release())

    async def _release(self) -> None:
        while self._finished:
            await asyncio.sleep(_RELEASE_DELAY)
            finished, self._finished = self._finished, set()
            if finished:
                with suppress(StoreError):
                    await self._store.write(attempts.release, finished)
