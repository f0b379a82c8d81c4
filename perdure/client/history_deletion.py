"""Deleting a session's histories, which hold previews of its content."""

from functools import partial

from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.workflowservice.v1 import DeleteWorkflowExecutionRequest

from perdure.contracts.internal import QUEUE_WORKFLOW
from perdure.contracts.public import REPLY_WORKFLOW
from perdure.temporal.api import TemporalApi

_OWN = (REPLY_WORKFLOW, QUEUE_WORKFLOW)


async def delete_histories(api: TemporalApi, runs: dict[str, list[str]]) -> None:
    """Delete the given runs and their continuations, and our others with those workflow ids."""
    temporal = api.temporal
    for workflow_id, first_runs in runs.items():
        run_ids = set(first_runs)
        quoted = workflow_id.replace("\\", "\\\\").replace("'", "\\'")
        with api.reaching():
            # Visibility lags, which is why the store's own list comes too.
            async for run in temporal.list_workflows(f"WorkflowId = '{quoted}'"):
                if run.id == workflow_id and run.close_time and run.workflow_type in _OWN:
                    run_ids.add(run.run_id)
        for run_id in run_ids:
            request = DeleteWorkflowExecutionRequest(
                namespace=temporal.namespace,
                workflow_execution=WorkflowExecution(workflow_id=workflow_id, run_id=run_id),
            )
            with api.reaching(), api.unless_missing():
                await api.send(
                    partial(temporal.workflow_service.delete_workflow_execution, request)
                )
