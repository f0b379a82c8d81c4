"""Workers under Temporal's worker versioning."""

from contextlib import suppress

import pytest
from temporalio.api.enums.v1 import RoutingConfigUpdateState
from temporalio.api.workflowservice.v1 import (
    DescribeWorkerDeploymentRequest,
    SetWorkerDeploymentCurrentVersionRequest,
)
from temporalio.common import VersioningBehavior, WorkerDeploymentVersion
from temporalio.service import RPCError
from temporalio.worker import WorkerDeploymentConfig

from perdure.testing import call
from tests.support.common import agent, recorder, until


def serve(world, build, **options):
    """A client with a worker, whose agent asks to pay and then names its build."""
    version = WorkerDeploymentVersion(world.queue, build)
    config = WorkerDeploymentConfig(version, use_worker_versioning=True, **options)
    payer = agent(call("pay"), build, tools=[recorder()])
    return world.serve(payer, agent(build, name="quick"), deployment_config=config)


async def make_current(client, build):
    service = client.temporal.workflow_service
    deployment = {"namespace": "default", "deployment_name": client.task_queue}

    async def is_set():
        with suppress(RPCError):  # until the worker has polled
            request = SetWorkerDeploymentCurrentVersionRequest(**deployment, build_id=build)
            return await service.set_worker_deployment_current_version(request)

    async def has_spread():
        request = DescribeWorkerDeploymentRequest(**deployment)
        info = (await service.describe_worker_deployment(request)).worker_deployment_info
        done = RoutingConfigUpdateState.ROUTING_CONFIG_UPDATE_STATE_COMPLETED
        return info.routing_config_update_state == done

    await until(is_set)
    await until(has_spread)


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
