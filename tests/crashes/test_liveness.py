"""Peers find a dead worker by its lock, and leave a live one alone.

The workers are `PATIENT`, so no lease or heartbeat runs out before a test would time out.
"""

import asyncio
from datetime import timedelta

import pytest
from temporalio.exceptions import ApplicationError

from tests.chaos.plans import use, write_plan
from tests.chaos.traps import HOLD, KILL
from tests.crashes.rig import is_unknown
from tests.support.common import both_executions, both_stores, until

PATIENT = {"heartbeat_timeout": 600}


async def hold_wire(rig, **options):
    rig.traps.set("effect", HOLD)
    await rig.begin([use("wire")], **PATIENT | options)
    await rig.reached("effect")


@both_stores
@both_executions
async def test_a_peer_takes_over_from_a_killed_worker(rig):
    await hold_wire(rig)
    heir = await rig.add_worker(**PATIENT)
    assert len(await rig.client.workers()) == 2

    rig.worker.kill()

    assert is_unknown((await rig.finish())["wire"])
    assert len(rig.entries("wire")) == 1
    [alive] = await rig.client.workers()
    assert alive.identity.startswith(f"{heir.pid}@")


@pytest.mark.parametrize("execution", ["local"])
async def test_a_killed_workers_workflow_task_is_not_left_to_time_out(rig):
    rig.traps.set("mid-stream", HOLD)
    write_plan(rig.ledger.folder, rig.session, [[use("wire")]])
    holder = await rig.add_worker(**PATIENT)
    run = await rig.client.temporal.start_workflow(
        "Reply",
        {"agent": "local", "input": "Go on."},
        id=rig.session,
        task_queue=rig.client.task_queue,
        task_timeout=timedelta(seconds=120),  # the longest that Temporal allows
    )

    for kills in (1, 2):  # Temporal treats the task that follows a failed one differently
        await until(lambda: len(rig.ledger.find("trapped")) == kills)  # noqa: B023
        heir = await rig.add_worker(**PATIENT)
        holder.kill()
        holder = heir
    rig.traps.remove("mid-stream")

    assert (await run.result())["finished_reason"] == "completed"
    events = (await run.fetch_history()).events
    failures = [event.workflow_task_failed_event_attributes.failure.message for event in events]
    assert failures.count("The worker was lost.") == 2


@pytest.mark.parametrize("point", ["before take", "mid-stream", "after turn commit"])
async def test_a_lone_worker_that_restarts_takes_over_from_itself(rig, point):
    rig.traps.set(point, KILL)
    await rig.begin([use("wire")], **PATIENT, identity="the same in every life")
    await rig.revive()

    assert (await rig.finish())["wire"].state == "success"


@both_stores
async def test_a_live_worker_that_is_wrongly_judged_dead_enters_the_tool_once(rig):
    rig.traps.set("effect", HOLD)
    await rig.begin([use("wire")], [use("sign")], **PATIENT, grace=600)
    await rig.reached("effect")
    rig.worker.terminate()  # so that the retry cannot come back to it
    await until(lambda: "worker stopping" in rig.worker.log)
    rig.env["CHAOS_LOCKS_SEEM_FREE"] = "1"
    judge = await rig.add_worker(**PATIENT)

    await rig.waiting("sign")
    assert "worker lost" in judge.log
    assert rig.worker.is_alive
    rig.traps.remove("effect")
    late_result = await until(lambda: rig.late_result("wire"))
    await rig.submit("sign")

    assert is_unknown((await rig.finish())["wire"])
    [entry] = rig.entries("wire")
    assert late_result == f"receipt:{entry.mark}"


async def give_up_until_a_peer_waits(rig, peer):
    """Fail the running attempt, as a timeout would, until the retry comes to the other worker."""
    run = rig.client.temporal.get_workflow_handle(rig.session)

    async def is_with_peer():
        [pending] = (await run.describe()).raw_description.pending_activities
        if pending.HasField("last_started_time"):
            if pending.last_worker_identity.startswith(f"{peer.pid}@"):
                return True
            ids = {"workflow_id": rig.session, "run_id": "", "activity_id": pending.activity_id}
            retry = ApplicationError("Too slow.", next_retry_delay=timedelta(milliseconds=1))
            await rig.client.temporal.get_async_activity_handle(**ids).fail(retry)
        return False

    await until(is_with_peer)
    await until(lambda: "waiting for the worker" in peer.log)


@both_stores
async def test_an_attempt_waits_for_the_live_worker_that_runs_its_tool(rig):
    await hold_wire(rig)
    await give_up_until_a_peer_waits(rig, await rig.add_worker(**PATIENT))

    rig.traps.remove("effect")

    assert (await rig.finish())["wire"].state == "success"
    assert len(rig.entries("wire")) == 1


async def test_an_attempt_stops_waiting_when_that_worker_dies(rig):
    await hold_wire(rig)
    await give_up_until_a_peer_waits(rig, await rig.add_worker(**PATIENT))

    rig.worker.kill()

    assert is_unknown((await rig.finish())["wire"])


@pytest.mark.parametrize("store_url", ["postgres"], indirect=True)
async def test_no_worker_is_lost_when_postgres_restarts(rig, postgres):
    await hold_wire(rig, heartbeat_timeout=5)
    peer = await rig.add_worker(heartbeat_timeout=5)
    await give_up_until_a_peer_waits(rig, peer)

    rig.worker.freeze()  # so that the peer is the first to connect again, by far
    postgres.stop()
    postgres.start()
    await asyncio.sleep(1.5)
    rig.worker.thaw()
    rig.traps.remove("effect")

    assert (await rig.finish())["wire"].state == "success"
    assert "worker lost" not in peer.log + rig.worker.log
