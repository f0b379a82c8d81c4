"""Which workers Temporal has lately heard from."""

import time

from temporalio.api.enums.v1 import TaskQueueType
from temporalio.api.taskqueue.v1 import TaskQueue
from temporalio.api.workflowservice.v1 import DescribeTaskQueueRequest
from temporalio.client import Client
from temporalio.service import RPCError

from perdure.temporal.api import RPC_TIMEOUT
from perdure.temporal.errors import unreachable


async def pollers(temporal: Client, task_queue: str, within: float) -> list[str]:
    """The identities of the workers that have polled a queue in the last so many seconds."""
    request = DescribeTaskQueueRequest(
        namespace=temporal.namespace,
        task_queue=TaskQueue(name=task_queue),
        task_queue_type=TaskQueueType.TASK_QUEUE_TYPE_WORKFLOW,
    )
    try:
        found = await temporal.workflow_service.describe_task_queue(
            request, retry=True, timeout=RPC_TIMEOUT
        )
    except RPCError as error:
        address = temporal.service_client.config.target_host
        raise unreachable(address, temporal.namespace, error) from None
    since = time.time() - within
    return sorted(p.identity for p in found.pollers if p.last_access_time.seconds >= since)
