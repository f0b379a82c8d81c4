"""A worker that is frozen, blocked or merely slow, and comes back."""

import pytest

from tests.chaos.plans import use
from tests.chaos.traps import BLOCK, FREEZE
from tests.crashes.rig import HEARTBEAT_TIMEOUT, is_unknown
from tests.support.common import both_executions, until


async def overtake(rig, point):
    """Freeze the worker, let another pass it, and thaw it while the reply is still open."""
    rig.traps.set(point, FREEZE)
    await rig.begin([use("wire")], [use("sign")])
    await rig.reached(point)
    heir = await rig.add_worker()
    await rig.waiting("sign")
    rig.worker.thaw()
    rig.worker.terminate()  # it leaves only when it has done all that it meant to
    assert await rig.worker.exited() == 0
    await rig.submit("sign")
    return heir, await rig.finish()


@both_executions
async def test_a_worker_frozen_before_its_claim_does_not_run_the_tool(rig):
    heir, results = await overtake(rig, "before claim wire")

    assert [entry.pid for entry in rig.entries("wire")] == [heir.pid]
    assert results["wire"].state == "success"


@both_executions
async def test_a_worker_frozen_after_its_claim_is_the_only_one_that_may_run_it(rig):
    heir, results = await overtake(rig, "after claim wire")

    assert heir.pid not in [entry.pid for entry in rig.entries("wire")]
    assert is_unknown(results["wire"])


@pytest.mark.parametrize("store_url", ["postgres"], indirect=True)
async def test_a_worker_frozen_inside_its_claim_loses_the_lock_and_the_claim(rig):
    heir, results = await overtake(rig, "during claim wire")

    assert [entry.pid for entry in rig.entries("wire")] == [heir.pid]
    assert results["wire"].state == "success"


async def test_a_worker_frozen_mid_stream_adds_no_token_when_it_thaws(rig):
    await overtake(rig, "mid-stream 0")

    lost, _kept = rig.ledger.find("request", turn=0)
    starts, deltas = await rig.seen("MODEL_CALL_START"), await rig.seen("TEXT_BLOCK_DELTA")
    assert not [e for e in deltas if e.offset > starts[1].offset and lost.mark in e.delta]


async def block(rig, point, *turns):
    """Block the first worker's event loop, and start another."""
    rig.traps.set(point, BLOCK)
    # With a free slot it would have a poll open, and Temporal could give it the retry as well.
    await rig.begin(*turns, max_concurrent=1)
    await rig.reached(point)
    return await rig.add_worker()


async def test_a_tool_that_blocks_the_event_loop_is_waited_for(rig):
    peer = await block(rig, "effect", [use("wire")])
    await until(lambda: "waiting for the worker" in peer.log)
    assert [worker.is_blocked for worker in await rig.client.workers()] == [True, False]

    rig.traps.remove("effect")

    assert (await rig.finish())["wire"].state == "success"
    assert len(rig.entries("wire")) == 1


async def test_past_its_timeout_it_has_an_unknown_outcome_and_its_late_result_is_kept(rig):
    await block(rig, "effect", [use("hurry")])
    assert is_unknown((await rig.finish())["hurry"])

    rig.traps.remove("effect")

    late_result = await until(lambda: rig.late_result("hurry"))
    [entry] = rig.entries("hurry")
    assert late_result == f"receipt:{entry.mark}"


async def test_work_that_may_be_repeated_is_taken_from_a_blocked_worker(rig):
    peer = await block(rig, "repeatable effect", [use("look")])

    await until(lambda: len(rig.entries("look")) == 2)

    rig.traps.remove("repeatable effect")
    assert (await rig.finish())["look"].state == "success"
    assert rig.entries("look")[1].pid == peer.pid


@pytest.mark.parametrize("execution", ["local"])
async def test_a_local_tool_that_blocks_the_event_loop_keeps_its_reply(rig):
    """The SDK renews a workflow task from a thread of its own, so nobody takes over."""
    rig.traps.set("effect", BLOCK)
    await rig.begin([use("wire")])
    await rig.reached("effect")
    await rig.add_worker()

    async def tasks():
        history = await rig.client.temporal.get_workflow_handle(rig.session).fetch_history()
        return sum(e.HasField("workflow_task_started_event_attributes") for e in history.events)

    async def outlasted_a_task():
        return await tasks() >= before + 2

    before = await tasks()
    await until(outlasted_a_task)
    rig.traps.remove("effect")

    assert (await rig.finish())["wire"].state == "success"
    assert len(rig.entries("wire")) == 1


@both_executions
async def test_a_tool_that_outlasts_the_heartbeat_timeout_runs_once(rig):
    await rig.begin([use("mail", seconds=HEARTBEAT_TIMEOUT * 2.5)])

    assert (await rig.finish())["mail"].state == "success"
    assert len(rig.entries("mail")) == 1
