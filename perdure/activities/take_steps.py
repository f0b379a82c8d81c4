"""Several short steps in one local activity, which saves the workflow a round for each."""

import time
from collections.abc import Awaitable
from dataclasses import replace

from temporalio import activity

from perdure.activities.activity_wrapper import report_model_failure
from perdure.activities.worker_loop import Outcome, Request, WorkerLoop, requests_for
from perdure.contracts.internal import MODEL_FAILURE, StepsTaken
from perdure.core.calls import CallRecord
from perdure.core.errors import ModelError
from perdure.core.loop import Action, ActOnCalls, begins_effect, can_carry_on, next_action
from perdure.core.state import LoopState, Reasoned
from perdure.core.text import clip
from perdure.runtime.runtime import Runtime
from perdure.runtime.step import Step

# No step begins past these, so the workflow is never far behind. Under local execution it would
# see no signal for about that long anyway.
_SECONDS, _MOST_STEPS = 2.0, 50
# Nobody reacts to a step that is over sooner, so it is not worth a round through the server.
_SLOW_STEP = 0.5


async def take_steps(rt: Runtime, state: LoopState) -> StepsTaken:
    loop = _InOneActivity(rt, state)
    try:
        await loop.go_round()
    except ModelError as error:
        if not loop.steps:  # then the history shows it as this activity's failure
            raise
        # The workflow would charge this to the first step, which is the only one that it knows.
        failure = report_model_failure(error)
        loop.steps.append(failure.message)
        if isinstance(next_action(loop.state), ActOnCalls):  # a tool's middleware ends the reply
            loop.state = loop.state.after_error(failure.message, MODEL_FAILURE)
        else:
            loop.state = loop.state.after_failure(failure)
    finally:
        rt.steps.release_next(state.reply_id)
    return StepsTaken(steps=loop.steps, state=loop.state, was_slow=loop.was_slow)


class _InOneActivity(WorkerLoop):
    def __init__(self, rt: Runtime, state: LoopState) -> None:
        super().__init__(rt, state)
        self.steps: list[str] = []
        self.was_slow = False
        self._began = self._step_began = time.monotonic()

    def may_take(self, action: Action) -> bool:
        is_spent = time.monotonic() - self._began > _SECONDS or len(self.steps) == _MOST_STEPS
        # A step that is finishing can absorb a cancellation, so the next would not hear of it.
        if self.steps and (is_spent or activity.is_cancelled()):
            return False
        return can_carry_on(self.state, action) and not (self.was_slow and begins_effect(action))

    def start(self, requests: list[Request]) -> list[Awaitable[Outcome]]:
        [only], self._step_began = requests, time.monotonic()
        return [self.perform(only, replace(self.step_for(only), then=self._step_after))]

    def _step_after(self, stored: Reasoned | CallRecord) -> Step | None:
        state = self.state_after(stored if isinstance(stored, Reasoned) else stored.outline())
        if not can_carry_on(state, action := next_action(state)):
            return None
        return self.step_for(*requests_for(state, action))

    def note(self, outcome: Outcome) -> None:
        super().note(outcome)
        self.was_slow |= time.monotonic() - self._step_began > _SLOW_STEP
        if isinstance(outcome, Reasoned):
            self.steps.append("model")
        else:
            self.steps.append(f"{clip(outcome.name, 64)}: {outcome.result or outcome.state}")
