"""Workers under Temporal's worker versioning."""

from contextlib import suppress

import pytest
from temporalio.api.enums.v1 import TaskQueueType
from temporalio.api.workflowservice.v1 import (
    DescribeTaskQueueRequest,
    DescribeWorkerDeploymentVersionRequest,
    SetWorkerDeploymentCurrentVersionRequest,
)
from temporalio.common import VersioningBehavior, WorkerDeploymentVersion
from temporalio.service import RPCError
from temporalio.worker import WorkerDeploymentConfig

from perdure.testing import call
from tests.support.common import agent, recorder, until

KINDS = (TaskQueueType.TASK_QUEUE_TYPE_WORKFLOW, TaskQueueType.TASK_QUEUE_TYPE_ACTIVITY)


def serve(world, build, **options):
    """A client with a worker, whose agent asks to pay and then names its build."""
    version = WorkerDeploymentVersion(world.queue, build)
    config = WorkerDeploymentConfig(version, use_worker_versioning=True, **options)
    payer = agent(call("pay"), build, tools=[recorder()])
    return world.serve(payer, agent(build, name="quick"), deployment_config=config)


async def make_current(client, build):
    service = client.temporal.workflow_service
    deployment = {"namespace": "default", "deployment_name": client.task_queue}

    async def has_polled_both_queues():
        request = DescribeWorkerDeploymentVersionRequest(namespace="default")
        request.deployment_version.deployment_name = client.task_queue
        request.deployment_version.build_id = build
        with suppress(RPCError):  # until its first poll
            found = await service.describe_worker_deployment_version(request)
            return {queue.type for queue in found.version_task_queues} >= set(KINDS)

    async def is_set():
        with suppress(RPCError):  # until the deployment has heard of the version
            request = SetWorkerDeploymentCurrentVersionRequest(**deployment, build_id=build)
            return await service.set_worker_deployment_current_version(request)

    async def is_routed_to(kind):
        """Ask the queue itself, since the deployment may go on saying that it is not done."""
        request = DescribeTaskQueueRequest(namespace="default", task_queue_type=kind)
        request.task_queue.name = client.task_queue
        routing = (await service.describe_task_queue(request)).versioning_info
        return routing.current_deployment_version.build_id == build

    await until(has_polled_both_queues)
    await until(is_set)
    for kind in KINDS:
        await until(lambda kind=kind: is_routed_to(kind))


@pytest.mark.parametrize(
    ("behavior", "finishes"),
    [(VersioningBehavior.UNSPECIFIED, "new"), (VersioningBehavior.PINNED, "old")],
)
async def test_new_replies_go_to_the_current_version_and_open_ones_follow_unless_pinned(
    world, behavior, finishes
):
    async with serve(world, "old", default_versioning_behavior=behavior) as client:
        await make_current(client, "old")
        parked = await client.start("helper", "pay")
        [waiting] = (await parked.wait()).pending

        async with serve(world, "new", default_versioning_behavior=behavior):
            await make_current(client, "new")
            # Each of these shares its connection with the old worker, as an eager start needs.
            async with world.connect(client.temporal) as other:
                for starter in (client, other):
                    assert (await (await starter.start("quick", "hi")).result()).text == "new"

            await parked.confirm(waiting.id)
            assert (await parked.result()).text == finishes
