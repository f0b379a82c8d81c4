"""The workflow that keeps a batch going. Its items are replies of their own, and the store has the
list of them, so this history is as short for 100,000 items as for a few hundred.
"""

from typing import Any

from temporalio import workflow

from perdure.contracts.internal import BATCH_WORKFLOW, Activity, BatchRequest, Dispatched
from perdure.contracts.public import Signal
from perdure.workflows import activity_calls

_ROUNDS_PER_RUN = 100


@workflow.defn(name=BATCH_WORKFLOW)
class BatchWorkflow:
    def __init__(self) -> None:
        self._woken = False

    @workflow.run
    async def run(self, payload: Any) -> Any:
        request, pauses = BatchRequest.model_validate(payload), iter(activity_calls.LOOKS)
        for _ in range(_ROUNDS_PER_RUN):
            self._woken = False
            dispatched = Dispatched.model_validate(
                await activity_calls.bookkeeping(Activity.DISPATCH, request, "start items")
            )
            workflow.set_current_details(str(dispatched.progress))
            if dispatched.has_more or self._woken:
                pauses = iter(activity_calls.LOOKS)
            elif dispatched.progress.is_done:
                return dispatched.progress.dump()
            elif dispatched.is_watched:
                await workflow.wait_condition(lambda: self._woken)
            else:
                summary = "wait for the last items"
                await activity_calls.wait_at_most(next(pauses), lambda: self._woken, summary)
        return workflow.continue_as_new(payload)

    @workflow.signal(name=Signal.WAKE.value, description="For Perdure's own use")
    def wake(self, *_: Any) -> None:
        self._woken = True
