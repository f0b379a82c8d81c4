"""A worker dies by SIGKILL, and another goes on."""

import pytest

from perdure import Client, Draft, InputRefused
from tests.chaos.plans import use
from tests.chaos.traps import HOLD, KILL
from tests.crashes.rig import is_unknown
from tests.support.common import both_executions, parked_status


@both_executions
async def test_dying_in_the_third_call_repeats_neither_of_the_first_two(rig):
    rig.traps.set("effect c", KILL)
    await rig.begin([use("wire", "a"), use("save", "b"), use("wire", "c")])
    await rig.revive()

    results = await rig.finish()

    assert [entry.call for entry in rig.ledger.find("entry")] == ["a", "b", "c"]
    assert results["a"].state == results["b"].state == "success"
    assert is_unknown(results["c"])


async def test_a_call_that_never_started_is_run(rig):
    rig.traps.set("before claim wire", KILL)
    await rig.begin([use("wire")])
    await rig.revive()

    assert (await rig.finish())["wire"].state == "success"
    assert len(rig.entries("wire")) == 1


async def test_an_idempotent_tool_runs_again_with_the_same_key(rig):
    rig.traps.set("repeatable effect", HOLD)
    await rig.begin([use("save")])
    await rig.seen("TOOL_RESULT_TEXT_DELTA")
    rig.worker.kill()
    rig.traps.remove("repeatable effect")
    await rig.worker.start()

    results = await rig.finish()

    first, second = rig.entries("save")
    assert first.key == second.key != ""
    assert results["save"].text == f"began:{second.mark} receipt:{second.mark}"


@both_executions
async def test_dying_mid_stream_leaves_the_answer_once_and_uses_up_no_attempt(rig):
    rig.traps.set("mid-stream", HOLD)
    await rig.begin()
    await rig.seen("TEXT_BLOCK_DELTA")
    rig.worker.kill()
    rig.traps.remove("mid-stream")
    await rig.worker.start()

    await rig.finish()

    _lost, kept = rig.ledger.find("request")
    draft = Draft()
    assert sum(draft.add(event) for event in rig.watched.steady) == 1
    assert draft.text == (await rig.reply.result()).text
    assert draft.text.split() == [f"0:{kept.mark}:{number}" for number in range(12)]
    assert [event.attempt for event in await rig.seen("MODEL_CALL_START")] == [1, 1]


@pytest.mark.parametrize("interrupt", [False, True])
async def test_subscribers_drop_the_output_of_a_run_that_was_lost(rig, interrupt):
    rig.traps.set("effect", HOLD)
    await rig.begin([use("pay")])
    await rig.approve("pay")
    await rig.seen("TOOL_RESULT_TEXT_DELTA")
    rig.worker.kill()
    if interrupt:
        rig.watched.was_interrupted = True
        await rig.reply.interrupt()
    await rig.worker.start()

    result = (await rig.finish())["pay"]

    draft = Draft()
    assert sum(draft.add(event) for event in rig.watched.steady) == 1
    assert "may or may not have taken effect" in result.text
    assert result.text in [b.text for b in draft.message.content if b.type == "tool_result"]


@both_executions
async def test_tools_that_finish_in_reverse_order_replay(rig):
    for id in "abc":
        rig.traps.set(f"repeatable effect {id}", HOLD)
    await rig.begin([use("look", id) for id in "abc"], [use("pay")])
    for id in "cba":
        rig.traps.remove(f"repeatable effect {id}")
        await rig.seen("TOOL_RESULT_END", tool_call_id=id)
    await parked_status(rig.client, rig.session)
    await rig.restart()
    await rig.approve("pay")

    assert list(await rig.finish()) == ["c", "b", "a", "pay"]
    assert "Nondeterminism" not in rig.worker.log


@pytest.mark.parametrize("worker_is_up", [True, False])
async def test_a_pause_outlives_its_worker_and_its_client(rig, worker_is_up):
    await rig.begin([use("pay")])
    await parked_status(rig.client, rig.session)
    rig.worker.kill()
    if worker_is_up:
        await rig.worker.start()

    address, store = rig.env["TEMPORAL_ADDRESS"], rig.env["PERDURE_STORE"]
    async with await Client.connect(address, store=store) as client:
        receipt = await rig.approve("pay", reply=await client.reply(rig.session))
    await rig.worker.start()

    assert (await rig.finish())["pay"].state == "success"
    assert receipt == "accepted"
    assert len(rig.entries("pay")) == len(await rig.seen("REQUIRE_USER_CONFIRM")) == 1


async def test_an_unknown_outcome_is_reported_to_the_model(rig):
    rig.traps.set("effect", KILL)
    await rig.begin([use("pay")])
    await rig.approve("pay")
    await rig.revive()

    assert is_unknown((await rig.finish())["pay"])
    assert len(rig.entries("pay")) == 1


@pytest.fixture
async def in_doubt(rig):
    """The approved call `ship` has lost its worker, and asks what to do."""
    rig.traps.set("effect", KILL)
    await rig.begin([use("ship")])
    await rig.approve("ship")
    await rig.revive()
    assert (await rig.waiting("ship", rerun=1)).outcome_unknown
    return rig


@both_executions
async def test_only_an_approval_that_names_the_rerun_runs_it_again(in_doubt):
    rig = in_doubt
    with pytest.raises(InputRefused, match="rerun=1"):
        await rig.reply.confirm("ship")
    run = rig.client.temporal.get_workflow_handle(rig.session)
    await run.signal("confirm", {"call_id": "ship", "confirmed": True})
    [refusal] = await rig.seen("INPUT_REFUSED")
    assert "rerun=1" in refusal.reason
    assert len(rig.entries("ship")) == 1

    await rig.approve("ship", rerun=1)

    assert (await rig.finish())["ship"].state == "success"
    assert len(rig.entries("ship")) == 2


async def test_a_call_in_doubt_can_be_denied(in_doubt):
    await in_doubt.deny("ship")

    result = (await in_doubt.finish())["ship"]

    assert result.state == "denied"
    assert "may or may not have taken effect" in result.text
    assert len(in_doubt.entries("ship")) == 1


async def test_a_call_in_doubt_can_be_given_its_result(in_doubt):
    await in_doubt.submit("ship", rerun=1)

    assert (await in_doubt.finish())["ship"].text == "receipt:by-hand"
    assert len(in_doubt.entries("ship")) == 1
