"""Several short steps in one local activity, which saves the workflow a round for each.

It is the workflow's own loop, on the same decisions. Nothing more has to be recorded: if this is
tried again, each step finds what it has stored, as it does after a reset.
"""

import time

from structlog.contextvars import bound_contextvars
from temporalio import activity

from perdure.activities.activity_wrapper import report_model_failure
from perdure.activities.model.reason import reason
from perdure.activities.tool.act import act
from perdure.contracts.internal import MODEL_FAILURE, ActRequest, ReasonRequest, StepsTaken
from perdure.core.errors import ModelError
from perdure.core.loop import ActOnCalls, begins_effect, can_carry_on, next_action
from perdure.core.state import CallOutline, LoopState
from perdure.core.text import clip
from perdure.runtime.runtime import Runtime

# No step begins past these, so the workflow is never far behind. Under local execution it would
# see no signal for about that long anyway.
_SECONDS, _MOST_STEPS = 2.0, 50
# Nobody reacts to a step that is over sooner, so it is not worth a round through the server.
_SLOW_STEP = 0.5


async def take_steps(rt: Runtime, state: LoopState) -> StepsTaken:
    deadline = time.monotonic() + _SECONDS
    steps: list[str] = []
    was_slow = False
    while can_carry_on(state, action := next_action(state)):
        if was_slow and begins_effect(action):
            break
        began = time.monotonic()
        try:
            if isinstance(action, ActOnCalls):
                call = await _act(rt, ActRequest.of(state, action.batch[0]))
                state = state.after_calls([call])
                steps.append(f"{clip(call.name, 64)}: {call.result or call.state}")
            else:
                state = state.after_reasoning(await reason(rt, ReasonRequest.of(state)))
                steps.append("model")
        except ModelError as error:
            if not steps:  # then the history shows it as this activity's failure
                raise
            # The workflow would charge this to the first step, which is the only one that it knows.
            failure = report_model_failure(error)
            if isinstance(action, ActOnCalls):  # a tool's middleware raised it, which ends a reply
                state = state.after_error(failure.message, MODEL_FAILURE)
            else:
                state = state.after_failure(failure)
            return StepsTaken(steps=(*steps, failure.message), state=state, was_slow=was_slow)
        was_slow |= time.monotonic() - began > _SLOW_STEP
        # A step that is finishing can absorb a cancellation, so the next would not hear of it.
        must_stop = activity.is_cancelled() or activity.is_worker_shutdown()
        if must_stop or time.monotonic() > deadline or len(steps) == _MOST_STEPS:
            break
    return StepsTaken(steps=steps, state=state, was_slow=was_slow)


async def _act(rt: Runtime, request: ActRequest) -> CallOutline:
    with bound_contextvars(call_id=request.call_id):
        call = await act(rt, request)
    assert isinstance(call, CallOutline), "only a pinned call is sent elsewhere"
    return call
