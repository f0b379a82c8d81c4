"""The workflow that a schedule starts. It hands the input to a session, and ends."""

from typing import Any

from temporalio import workflow
from temporalio.common import SearchAttributeKey

from perdure.contracts.internal import FIRING_WORKFLOW, Activity, FiringRequest
from perdure.workflows import activity_calls

_DUE_AT = SearchAttributeKey.for_datetime("TemporalScheduledStartTime")


@workflow.defn(name=FIRING_WORKFLOW)
class FiringWorkflow:
    """A schedule cannot start a reply itself, since it adds the time to the workflow's id."""

    @workflow.run
    async def run(self, payload: Any) -> Any:
        info = workflow.info()
        due_at = info.typed_search_attributes.get(_DUE_AT) or info.workflow_start_time
        request = FiringRequest.model_validate(payload).but(due_at=due_at.timestamp())
        return await activity_calls.bookkeeping(Activity.FIRE, request, "start or queue the reply")
