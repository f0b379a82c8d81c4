"""The steps that this worker is running: each a model call, a tool call, or a reply's hooks.

A step belongs to the worker, and not to the attempt that began it. Temporal gives an attempt up
when its worker is slow or out of reach, and cancelling a tool then would turn a healthy call into
an unknown outcome. So a step stops only when its reply is stopping, or its worker is.
"""

import asyncio
import math
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, TypeVar

from temporalio import activity

from perdure.core.errors import PerdureError, StoreError
from perdure.core.events import Event
from perdure.core.records.reply_context import ReplyContext
from perdure.core.records.results import Ending, FinishedReason
from perdure.plumbing.background import cancel_all, detach
from perdure.plumbing.fair_semaphore import FairSemaphore
from perdure.runtime.cancellation_guards import as_ordinary_failures
from perdure.runtime.reply_storage import StepRun
from perdure.runtime.step import Step, StepKillsWorkers, WorkerStopping
from perdure.runtime.step_ownership import StepOwnership
from perdure.store import changes
from perdure.store.documents import Interrupted, ReplyEnded
from perdure.store.feeds.event_writer import EventBuffer, EventWriter
from perdure.store.reads import queries
from perdure.store.replies import interrupts, lifecycle
from perdure.store.replies.interrupts import StopCause
from perdure.store.workers import attempts
from perdure.store.workers.attempts import FATAL_DEATHS, Attempt, StepId
from perdure.temporal.api import TemporalApi

T = TypeVar("T")
_RUN_CHECK_INTERVAL = 1.0
_CURRENT: ContextVar["_Running"] = ContextVar("step")


class TaskStopped(Exception):
    """The model has stopped this step's background task, and its reply goes on."""


@dataclass(eq=False)
class _Running:
    step: Step
    task: asyncio.Task[Any] = field(init=False)
    attempt: Attempt = field(init=False)
    buffer: EventBuffer = field(init=False)
    deaths: int = 0
    inputs: Any = None
    has_begun: bool = False
    stopped_by: StopCause | None = None
    storing: StepRun | None = None


class Steps:
    def __init__(self, api: TemporalApi, worker_id: str, max_concurrent: int | None) -> None:
        self._api, self._store = api, api.store
        self._patient_store = patient = api.store.with_timeout(math.inf)
        self._ownership = StepOwnership(patient, worker_id)
        self.release_next = self._ownership.release_next
        self._writer = EventWriter(patient)
        self._slots = FairSemaphore(max_concurrent) if max_concurrent else None
        self._running: dict[StepId, _Running] = {}

    async def run(self, step: Step, work: Callable[[], Awaitable[T]]) -> T:
        """Raises `Interrupted` if the reply stopped it, once it has recorded how far it got."""
        while await self.join(step.id):
            if activity.is_worker_shutdown():
                raise WorkerStopping
        self._running[step.id] = running = _Running(step)
        running.task = asyncio.create_task(self._perform(running, work))
        running.task.add_done_callback(lambda _: self._forget(running))
        await self._await(running)
        if running.stopped_by is StopCause.TASK:
            raise TaskStopped
        if running.stopped_by:
            is_over = running.stopped_by is StopCause.ENDED
            raise (ReplyEnded if is_over else Interrupted)(step.id.reply_id)
        result: T = running.task.result()
        return result

    async def join(self, id: StepId) -> bool:
        """If this step is running here, wait for it as its own activity would, and say so."""
        if running := self._running.get(id):
            await self._await(running)
        return running is not None

    @property
    def has_room(self) -> bool:
        return not (self._slots and self._slots.locked())

    def current(self) -> Step:
        return _CURRENT.get().step

    async def inputs(self) -> Any:
        """What the calling step's `begin` gives. Asking again reads the store again."""
        running = _CURRENT.get()
        inputs, running.inputs = running.inputs, None
        assert running.step.begin is not None
        return inputs or await self._patient_store.write(running.step.begin, running.buffer.batch())

    async def write_last(self, work: Callable[..., T], *args: Any) -> T:
        """The write that ends the calling step. It may also take the next one."""
        if (running := _CURRENT.get()).step.then:
            return await self._ownership.write_last(running.step, running.attempt, work, *args)
        return await self._patient_store.write(work, *args)

    @asynccontextmanager
    async def idling(self) -> AsyncIterator[None]:
        """While the calling step only waits, the loss of this worker does not count against it."""
        running = _CURRENT.get()
        await self._patient_store.write(attempts.count_run, running.attempt, running.deaths)
        yield
        await self._patient_store.write(attempts.count_run, running.attempt, running.deaths + 1)

    def buffer(self) -> EventBuffer:
        """The events of the step that calls this."""
        return _CURRENT.get().buffer

    def emitter(self) -> Callable[[Sequence[Event]], None]:
        """Before or outside a step, as when an edit is judged, events go nowhere."""
        running = _CURRENT.get(None)
        return running.buffer.emit if running and running.has_begun else lambda events: None

    def storing_once(self, ctx: ReplyContext, undoes: str | None = None) -> ReplyContext:
        """The context for one run of users' code in the calling step. Any earlier run is over."""
        self.stop_storing()
        running = _CURRENT.get()
        running.storing = StepRun(running.attempt, undoes)
        return running.storing.bound(ctx)

    def stop_storing(self) -> None:
        """The calling step has given up on its run, whose code may go on all the same."""
        if run := _CURRENT.get().storing:
            run.is_given_up = True

    def has_step_of(self, reply_id: str) -> bool:
        return any(step.reply_id == reply_id for step in self._running)

    async def stop_as_told(self, reply_ids: Collection[str]) -> None:
        """Stop the steps of those replies that the store says are stopping."""
        causes = await self._store.read(interrupts.find, reply_ids)
        for running in list(self._running.values()):
            reply_id = running.step.id.reply_id
            cause = causes.get(reply_id) or causes.get(running.step.id)
            if cause not in running.step.stops_for or running.stopped_by or running.task.done():
                continue
            running.stopped_by = cause
            try:
                if cause is StopCause.INTERRUPTED and not running.step.is_hook:
                    ending = Ending(reason=FinishedReason.INTERRUPTED)
                    await self._store.write(lifecycle.stop, reply_id, ending)
            finally:
                running.task.cancel()

    @asynccontextmanager
    async def serving(self, grace: float) -> AsyncIterator[None]:
        try:
            yield
            # Temporal's own grace period covers only the steps whose attempts it has not given up.
            if tasks := [running.task for running in self._running.values()]:
                await asyncio.wait(tasks, timeout=grace)
        finally:
            await cancel_all(running.task for running in self._running.values())
            self._ownership.close()

    async def _perform(self, running: _Running, work: Callable[[], Awaitable[T]]) -> T:
        _CURRENT.set(running)
        step = running.step
        async with (
            await self._slot_for(step),
            self._ownership.owning(step) as taken,
        ):
            running.attempt = taken.attempt
            running.buffer = EventBuffer(self._writer, taken.attempt)
            if (deaths := taken.deaths) >= FATAL_DEATHS:
                error = StepKillsWorkers(step.what)
                if step.give_up is None:
                    raise error
                outcome: T = await step.give_up(str(error))
                return outcome
            if deaths:  # it may kill this worker too, before the next check
                await self.stop_as_told([step.id.reply_id])
                await asyncio.sleep(0)  # where the cancellation, if any, arrives
            running.deaths, running.inputs, running.has_begun = deaths, taken.inputs, True
            with as_ordinary_failures():
                outcome = await work()
            if running.storing:
                running.storing.is_done = not running.storing.is_given_up
            return outcome

    async def _slot_for(self, step: Step) -> AbstractAsyncContextManager[None]:
        """Local activities pass through no queue of Temporal's, so owners take turns here too."""
        if step.is_hook or self._slots is None:
            return nullcontext()
        owner = None
        if self._slots.locked():
            with suppress(StoreError):  # the step itself waits for the store, or reports it
                _, details = await self._store.read(queries.reply_and_details, step.id.reply_id)
                owner = details.owner
        return self._slots.place(owner)

    async def _await(self, running: _Running) -> None:
        """Wait for a step to end. If Temporal cancels this attempt, see whether it has to."""
        try:
            await asyncio.wait([running.task])
        except asyncio.CancelledError:
            details = activity.cancellation_details()
            must_stop = activity.is_worker_shutdown()
            try:
                await self.stop_as_told([running.step.id.reply_id])
            except StoreError:
                must_stop |= bool(details and details.cancel_requested)
            if running.has_begun and not (must_stop or running.stopped_by):
                watcher = detach(self._stop_when_run_is_gone(running))
                running.task.add_done_callback(lambda _: watcher.cancel())
                raise
            if not running.stopped_by:
                running.task.cancel()
            await asyncio.wait([running.task])
            if not (running.stopped_by or running.has_begun):
                raise

    async def _stop_when_run_is_gone(self, running: _Running) -> None:
        """A run that was terminated leaves no word in the store."""
        while True:
            with suppress(PerdureError):
                if not await self._api.is_open(str(activity.info().workflow_id)):
                    running.task.cancel()
                    return
            await asyncio.sleep(_RUN_CHECK_INTERVAL)

    async def stop_as_told_for_ever(self, interval: float) -> None:
        with self._store.changes.watch(changes.INTERRUPTS) as change:
            while True:
                await change.wait_at_most(interval)
                # A hook is entered even if its reply is stopping, so it waits for the next look.
                steps = [
                    r.step for r in self._running.values() if r.has_begun or not r.step.is_hook
                ]
                if reply_ids := {step.id.reply_id for step in steps}:
                    with suppress(StoreError):
                        await self.stop_as_told(reply_ids)

    def _forget(self, running: _Running) -> None:
        del self._running[running.step.id]
        if not running.task.cancelled():
            running.task.exception()  # if no attempt is there to raise it, the next one begins anew
