"""Which workers are on a task queue."""

import os
import socket
import sys
import time
from datetime import timedelta

from temporalio.api.enums.v1 import TaskQueueType
from temporalio.api.taskqueue.v1 import TaskQueue
from temporalio.api.workflowservice.v1 import DescribeTaskQueueRequest
from temporalio.client import Client
from temporalio.service import RPCError

from perdure.dispatch import unreachable

# An idle worker polls anew every minute, but Temporal lists it for five after its last poll.
_SILENT_SECONDS = 75


async def live_workers(temporal: Client, queue: str) -> list[str]:
    """Their identities, which by default are `PID@HOST`."""
    request = DescribeTaskQueueRequest(
        namespace=temporal.namespace,
        task_queue=TaskQueue(name=queue),
        task_queue_type=TaskQueueType.TASK_QUEUE_TYPE_WORKFLOW,
    )
    try:
        found = await temporal.workflow_service.describe_task_queue(
            request, retry=True, timeout=timedelta(seconds=10)
        )
    except RPCError as error:
        address = temporal.service_client.config.target_host
        raise unreachable(address, temporal.namespace, error) from None
    return sorted(
        poller.identity
        for poller in found.pollers
        if time.time() - poller.last_access_time.seconds < _SILENT_SECONDS
        and not _has_exited(poller.identity)
    )


def _has_exited(identity: str) -> bool:
    """Only a process of this machine can be known to have."""
    pid, _, host = identity.partition("@")
    if sys.platform == "win32" or host != socket.gethostname() or not pid.isdecimal():
        return False
    try:
        os.kill(int(pid), 0)  # sends nothing
    except (OSError, OverflowError) as error:
        return not isinstance(error, PermissionError)
    return int(pid) == os.getpid()  # in a container, an earlier process may have had our id
