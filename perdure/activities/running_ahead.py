"""Beginning a reply's next step at once, while Temporal is still scheduling its activity.

The activity then joins that step, so Temporal's round trips pass while the model thinks. Only speed
rests on what is kept here. An activity that goes to another worker waits for the step through the
store, and finds its result or its failure there.
"""

import asyncio
from collections.abc import Awaitable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace

from structlog.contextvars import bind_contextvars, unbind_contextvars
from temporalio import activity

from perdure.activities.activity_wrapper import cancel_after_grace
from perdure.activities.model.reason import reason
from perdure.activities.open_and_close import open_reply
from perdure.activities.tool.act import act
from perdure.activities.worker_loop import Outcome, Request, WorkerLoop
from perdure.contracts.internal import ActRequest, Elsewhere, Opened, OpenRequest, ReasonRequest
from perdure.core.errors import PerdureError
from perdure.core.loop import Action, can_run_ahead
from perdure.core.state import CallOutline, LoopState, Reasoned
from perdure.plumbing.background import detach
from perdure.runtime.runtime import Runtime
from perdure.runtime.step import NotAhead

# A run that is terminated, or cut off from Temporal, stops after at most this many rounds.
MOST_AHEAD = 3
_FORGOTTEN_AFTER_SECONDS = 10.0


@dataclass
class _StepAhead:
    round: int
    task: asyncio.Future[Outcome]
    is_joined: bool = False


class _Lead(WorkerLoop):
    """How far this worker has taken one reply."""

    def __init__(self, rt: Runtime, state: LoopState) -> None:
        super().__init__(rt, state)
        self.is_over = False
        self.activities = 0
        """How many of the reply's activities are running on this worker."""
        self.forgetting: asyncio.TimerHandle | None = None
        self._steps: dict[Request, _StepAhead] = {}
        self._rounds = self._scheduled = 0
        """How many rounds have begun, and the latest whose activity has come."""
        self._going: asyncio.Future[None] | None = None

    @property
    def is_going(self) -> bool:
        return not (self._going is None or self._going.done())

    def cancel_forgetting(self) -> None:
        if self.forgetting:
            self.forgetting.cancel()

    def go_on(self) -> None:
        if not self.is_going:
            self._going = detach(self._go_round_quietly())

    async def join(self, request: Request) -> Outcome | None:
        """The outcome of an activity's step, or None if the activity must take the step itself."""
        step = self._steps.get(request)
        self._scheduled = max(self._scheduled, step.round if step else self._rounds)
        self._steps = {key: one for key, one in self._steps.items() if one.round >= self._scheduled}
        if step is None or step.task.cancelled():
            return None
        self.go_on()
        step.is_joined = True
        try:
            await self.rt.steps.join(self.step_for(request).id)
            outcome = await step.task
        except NotAhead:
            return None
        finally:
            step.is_joined = False
        # A pause or a call's wait may have ended since, so the activity asks the store again.
        if isinstance(outcome, Reasoned):
            return None if outcome.declined == "paused" else outcome
        return outcome if outcome.result else None

    def may_take(self, action: Action) -> bool:
        if self.is_over or self._rounds - self._scheduled >= MOST_AHEAD:
            return False
        # A worker that is full leaves it to Temporal's queue to say whose turn it is.
        is_fit = self.rt.steps.has_room and self.rt.guard.may_work
        return is_fit and not activity.is_worker_shutdown() and can_run_ahead(self.state, action)

    def start(self, requests: list[Request]) -> list[Awaitable[Outcome]]:
        if not self._steps.keys().isdisjoint(requests):  # it has failed, or was left to activities
            raise NotAhead
        self._rounds += 1
        for request in requests:
            work = self.perform(request, replace(self.step_for(request), is_ahead=True))
            self._steps[request] = _StepAhead(self._rounds, _in_background(work))
        return [_in_background(self._attend(self._steps[request])) for request in requests]

    async def _go_round_quietly(self) -> None:
        unbind_contextvars("call_id")
        bind_contextvars(reply_id=self.state.reply_id)
        with suppress(Exception):  # the step's own activity reports it
            await self.go_round()

    async def _attend(self, step: _StepAhead) -> Outcome:
        """Without an activity, a step has no heartbeat by which to hear of a termination."""
        stopping = detach(cancel_after_grace(step.task, self.rt))
        step.task.add_done_callback(lambda _: stopping.cancel())
        while not (await asyncio.wait([step.task], timeout=self.rt.lease_seconds))[0]:
            with suppress(PerdureError):
                session = str(activity.info().workflow_id)
                if not (step.is_joined or await self.rt.api.is_open(session)):
                    step.task.cancel()
        return step.task.result()


class Leads:
    """The activities from which a worker runs ahead, and its lead in each reply."""

    def __init__(self) -> None:
        self._leads: dict[str, _Lead] = {}

    async def open(self, rt: Runtime, request: OpenRequest) -> Opened:
        opened = await open_reply(rt, request)
        if request.may_run_ahead and not opened.settings.local:
            self._lead_from(rt, opened.first_state())
        return opened

    async def reason(self, rt: Runtime, request: ReasonRequest) -> Reasoned:
        with self._using(request.reply_id) as lead:
            if lead and isinstance(outcome := await lead.join(request), Reasoned):
                return outcome
        self._forget(request.reply_id)
        outcome = await reason(rt, request)
        if settings := request.settings:
            state = LoopState(reply_id=request.reply_id, settings=settings, turns=request.turn)
            self._lead_from(rt, state.after_reasoning(outcome))
        return outcome

    async def act(self, rt: Runtime, request: ActRequest) -> CallOutline | Elsewhere:
        with self._using(request.reply_id) as lead:
            outcome = (lead and await lead.join(request)) or await act(rt, request)
            assert not isinstance(outcome, Reasoned)
            if lead and isinstance(outcome, CallOutline):
                lead.note(outcome)
                lead.go_on()
            return outcome

    def _lead_from(self, rt: Runtime, state: LoopState) -> None:
        self._forget(state.reply_id)
        self._leads[state.reply_id] = lead = _Lead(rt, state)
        lead.go_on()
        self._forget_later(lead)

    @contextmanager
    def _using(self, reply_id: str) -> Iterator[_Lead | None]:
        if (lead := self._leads.get(reply_id)) is None:
            yield None
            return
        lead.activities += 1
        try:
            yield lead
        except Exception:  # the workflow decides what follows a failure
            self._forget(reply_id)
            raise
        finally:
            lead.activities -= 1
            self._forget_later(lead)

    def _forget_later(self, lead: _Lead) -> None:
        """The reply may park, end or move to other workers, and this one would not be told."""

        def forget() -> None:
            if lead.activities or lead.is_going:
                self._forget_later(lead)
            else:
                self._forget(lead.state.reply_id)

        lead.cancel_forgetting()
        if not lead.is_over:
            loop = asyncio.get_running_loop()
            lead.forgetting = loop.call_later(_FORGOTTEN_AFTER_SECONDS, forget)

    def _forget(self, reply_id: str) -> None:
        if lead := self._leads.pop(reply_id, None):
            lead.is_over = True
            lead.cancel_forgetting()


def _in_background(step: Awaitable[Outcome]) -> asyncio.Future[Outcome]:
    """If no activity comes for a step that has failed, the store has all that matters of it."""
    task = detach(step)
    task.add_done_callback(lambda _: task.cancelled() or task.exception())
    return task
