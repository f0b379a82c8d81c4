"""The worker of the floor and of both Temporal peers."""

from contextlib import AbstractAsyncContextManager, nullcontext
from typing import Any

from temporalio.client import Client
from temporalio.worker import Worker
from temporalio.worker.workflow_sandbox import SandboxedWorkflowRunner, SandboxRestrictions

from benchmarks.contestants import Seat


def worker(
    client: Client, seat: Seat, serve: bool, **options: Any
) -> AbstractAsyncContextManager[object]:
    """The SDK's defaults. As with Perdure, the sandbox is on and imports nothing again per run."""
    if not serve:
        return nullcontext()
    restrictions = SandboxRestrictions.default.with_passthrough_modules("benchmarks")
    runner = SandboxedWorkflowRunner(restrictions=restrictions)
    return Worker(client, task_queue=seat.task_queue, workflow_runner=runner, **options)
