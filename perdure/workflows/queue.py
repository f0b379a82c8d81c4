"""The workflow with which release 0.1 started queued messages. The outbox does that now.

It is kept so that a run which that release left open replays. Its activity then lets it finish.
"""

from datetime import timedelta
from typing import Any

from temporalio import workflow

from perdure.contracts.internal import QUEUE_WORKFLOW, Activity, QueueRequest
from perdure.contracts.public import Signal
from perdure.workflows import activity_calls

_HEARTBEAT_TIMEOUT = timedelta(seconds=5)


@workflow.defn(name=QUEUE_WORKFLOW)
class QueueWorkflow:
    def __init__(self) -> None:
        self._woken = False

    @workflow.run
    async def run(self, payload: Any) -> None:
        request, pauses = QueueRequest.model_validate(payload), iter(activity_calls.LOOKS)
        while not workflow.info().is_continue_as_new_suggested():
            self._woken = False
            if await activity_calls.remote(
                Activity.START_QUEUED, request, _HEARTBEAT_TIMEOUT, "start next"
            ):
                # A reply wakes the queue as it ends, but a terminated one cannot. The queue would
                # wait for ever, so it also looks again on a timer.
                await activity_calls.wait_at_most(next(pauses), lambda: self._woken)
                if self._woken:
                    pauses = iter(activity_calls.LOOKS)
            elif not self._woken:
                return
        workflow.continue_as_new(payload)

    @workflow.signal(name=Signal.WAKE.value)
    def wake(self, *_: Any) -> None:
        self._woken = True
