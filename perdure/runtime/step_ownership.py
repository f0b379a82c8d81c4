"""Taking a step for this worker: once no live worker has it, and unless it keeps killing them."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any, TypeVar

from temporalio import activity

from perdure.core.errors import StoreError
from perdure.observability.log import log
from perdure.plumbing.background import detach, first_of
from perdure.runtime.isolation import Isolation
from perdure.runtime.step import NotAhead, Step, Taken, WorkerStopping, end_and_take_next, take
from perdure.store import Store
from perdure.store.workers import attempts
from perdure.store.workers.attempts import FATAL_DEATHS, SUSPECT_DEATHS, Attempt, HeldBy, StepId

T = TypeVar("T")
# A step that has waited longer for its turn reads the store again, for any message or pause.
_NEXT_KEPT_SECONDS = 0.5
# The next step to begin usually comes sooner, and then its transaction releases the last one.
_RELEASE_DELAY = 0.05
_LOOK_SECONDS, _BLOCKED_LOOK_SECONDS = 0.02, 0.2


class StepOwnership:
    def __init__(self, store: Store, worker_id: str) -> None:
        self._store, self._worker_id = store, worker_id
        self._next: dict[str, tuple[Taken, asyncio.TimerHandle]] = {}
        """By reply: the step that was taken with the last one's commit, and has yet to begin."""
        self._isolation = Isolation()
        self._held: set[Attempt] = set()
        self._finished: set[Attempt] = set()
        self._releasing: asyncio.Task[None] | None = None
        self._awaited: dict[StepId, asyncio.Event] = {}
        """The steps that other workers are running, and that an attempt here waits for."""
        self._watching: asyncio.Task[None] | None = None

    @asynccontextmanager
    async def owning(self, step: Step) -> AsyncIterator[Taken]:
        await self._isolation.until_open()
        taken = self._pop_next(step.id.reply_id, step.id)
        attempt = taken.attempt if taken else Attempt(step.id, self._worker_id)
        self._held.add(attempt)
        try:
            taken = taken or await self._take(step, attempt)
            if not SUSPECT_DEATHS <= (deaths := taken.deaths) < FATAL_DEATHS:
                with self._isolation.shared():
                    yield taken
                return
            log().warning("running a step apart from others", step=attempt.step.name, deaths=deaths)
            is_last_run = deaths + 1 == FATAL_DEATHS
            async with self._isolation.alone() if is_last_run else self._isolation.in_small_group():
                await self._store.write(attempts.count_run, attempt, deaths + 1)
                yield taken
        finally:
            if attempt in self._held:
                self._held.remove(attempt)
                self._release_soon(attempt)

    async def write_last(
        self, step: Step, attempt: Attempt, work: Callable[..., T], *args: Any
    ) -> T:
        def keep(written: asyncio.Future[tuple[T, Taken | None]]) -> None:
            if written.cancelled() or written.exception():
                return
            self._held.discard(attempt)
            if taken := written.result()[1]:
                self.release_next(reply_id := step.id.reply_id)
                timer = loop.call_later(_NEXT_KEPT_SECONDS, self.release_next, reply_id)
                self._next[reply_id] = taken, timer

        # A transaction outlives a cancellation, and what it has taken must still be released.
        loop = asyncio.get_running_loop()
        writing = detach(self._store.write(end_and_take_next, step, attempt, work, *args))
        writing.add_done_callback(keep)
        return (await asyncio.shield(writing))[0]

    def release_next(self, reply_id: str) -> None:
        self._pop_next(reply_id, None)

    def _pop_next(self, reply_id: str, wanted: StepId | None) -> Taken | None:
        if reply_id not in self._next:
            return None
        taken, timer = self._next.pop(reply_id)
        timer.cancel()
        if taken.attempt.step == wanted:
            return taken
        self._release_soon(taken.attempt)
        return None

    def close(self) -> None:
        """The worker releases all its steps as it leaves."""
        timers = (timer for _, timer in self._next.values())
        for pending in filter(None, (self._releasing, self._watching, *timers)):
            pending.cancel()

    async def _take(self, step: Step, attempt: Attempt) -> Taken:
        """Another worker may have run ahead to this step, or be slow, or out of Temporal's reach.

        Going on would then call a model twice, or make a healthy call's outcome unknown. So this
        attempt waits for that worker, and finds what it has stored.
        """
        began, force, is_logged = time.monotonic(), False, False
        while isinstance(found := await self._try_to_take(step, attempt, force), HeldBy):
            if step.is_ahead:
                raise NotAhead
            if activity.is_worker_shutdown():
                raise WorkerStopping
            # A first attempt that waits for a worker which has run ahead is no news.
            if not is_logged and (found.is_blocked or activity.info().attempt > 1):
                log().info("waiting for the worker that runs this step", worker=found.identity)
                is_logged = True
            if not found.is_blocked:
                await first_of(self._until_let_go(step.id), activity.wait_for_worker_shutdown())
                continue
            timeout = await step.blocked_timeout() if step.blocked_timeout else 0
            force = time.monotonic() - began >= timeout
            await asyncio.sleep(0 if force else _BLOCKED_LOOK_SECONDS)
        return found

    async def _until_let_go(self, step: StepId) -> None:
        self._awaited[step] = is_let_go = asyncio.Event()
        if self._watching is None or self._watching.done():
            self._watching = asyncio.create_task(self._watch_peers())
        try:
            await is_let_go.wait()
        finally:
            del self._awaited[step]

    async def _watch_peers(self) -> None:
        """With many workers most activities wait like this, so one read serves them all."""
        while awaited := dict(self._awaited):
            running: set[StepId] = set()
            with suppress(StoreError):  # each attempt then meets the cause itself
                running = await self._store.read(attempts.running, {s.reply_id for s in awaited})
            for step in awaited.keys() - running:
                awaited[step].set()
            await asyncio.sleep(_LOOK_SECONDS)

    async def _try_to_take(self, step: Step, attempt: Attempt, force: bool) -> Taken | HeldBy:
        # Two workers that each released a step of the other's reply here could deadlock.
        finished = {one for one in self._finished if one.step.reply_id == step.id.reply_id}
        self._finished -= finished
        taking = asyncio.create_task(self._store.write(take, step, attempt, finished, force))
        try:
            return await asyncio.shield(taking)
        except BaseException:
            # A transaction on a thread outlives a cancellation. If it committed after its release,
            # it would keep the step from every other worker, so it is released once it is over.
            taking.add_done_callback(lambda _: self._release_soon(attempt, *finished))
            taking.add_done_callback(lambda _: taking.cancelled() or taking.exception())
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
