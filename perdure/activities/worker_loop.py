"""The workflow's own loop, on the same decisions, for a worker that need not wait for the workflow.

Nothing more has to be recorded. Whoever comes to a step again finds what it has stored, as after a
reset. `take_steps.py` goes round this loop for local execution, and `running_ahead.py` otherwise.
"""

from abc import ABC, abstractmethod
from collections.abc import Awaitable

from structlog.contextvars import bound_contextvars
from temporalio import activity

from perdure.activities.model.prompt import turn_step
from perdure.activities.model.reason import reason
from perdure.activities.tool.act import act, call_step
from perdure.contracts.internal import ActRequest, ReasonRequest
from perdure.core.loop import Action, ActOnCalls, next_action
from perdure.core.state import CallOutline, LoopState, Reasoned
from perdure.runtime.runtime import Runtime
from perdure.runtime.step import Step

Request = ReasonRequest | ActRequest
Outcome = Reasoned | CallOutline


class WorkerLoop(ABC):
    def __init__(self, rt: Runtime, state: LoopState) -> None:
        self.rt, self.state = rt, state

    async def go_round(self) -> None:
        while self.may_take(action := next_action(self.state)):
            for step in self.start(requests_for(self.state, action)):
                self.note(await step)
            if activity.is_worker_shutdown():
                return

    @abstractmethod
    def may_take(self, action: Action) -> bool: ...

    @abstractmethod
    def start(self, requests: list[Request]) -> list[Awaitable[Outcome]]:
        """Have `perform` take the steps of one round: a model call, or the calls of a batch."""

    def note(self, outcome: Outcome) -> None:
        self.state = self.state_after(outcome)

    def state_after(self, outcome: Outcome) -> LoopState:
        if isinstance(outcome, Reasoned):
            return self.state.after_reasoning(outcome)
        return self.state.after_calls([outcome])

    def step_for(self, request: Request) -> Step:
        return (
            call_step(request) if isinstance(request, ActRequest) else turn_step(self.rt, request)
        )

    async def perform(self, request: Request, step: Step) -> Outcome:
        if isinstance(request, ReasonRequest):
            return await reason(self.rt, request, step)
        with bound_contextvars(call_id=request.call_id):
            call = await act(self.rt, request, step)
        assert isinstance(call, CallOutline), "only a pinned call is sent elsewhere"
        return call


def requests_for(state: LoopState, action: Action) -> list[Request]:
    """What the workflow gives the activities of this action."""
    if isinstance(action, ActOnCalls):
        return [ActRequest.of(state, call) for call in action.batch if call.can_advance]
    return [ReasonRequest.of(state)]
