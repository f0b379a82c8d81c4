"""Nothing but the right answer lifts a hold, and a hold shows a fork nothing of its source."""

import pytest

from perdure import OutcomeUnknown, tool
from perdure.testing import call
from perdure.toolsets.workspace import workspace_tools
from tests.client.test_doubts import obey, payer, say
from tests.support.common import agent, both_stores, recorder, until


def script(*turns):
    """Goes on through its turns after a rewind, where `ScriptedModel` would go back."""
    left = list(turns)
    return lambda request: left.pop(0) if left else "Done."


@pytest.mark.parametrize("happened", [None, True])
async def test_approving_invoice_8_does_not_free_a_repeat_of_invoice_7(world, happened):
    pay = payer(TimeoutError())
    async with world.serve(agent(obey, tools=[pay])) as client:
        reply, [held] = await say(client, world.session, "7 8 7")
        await reply.confirm(held.id, happened=happened)
        await reply.wait()
    assert pay.runs == ["7", "8"]


async def test_two_dropped_payments_take_two_approvals(world):
    pay = payer(TimeoutError())
    turns = [call("pay", invoice="1111"), call("pay", invoice="2222"), "Done."]
    turns += [call("pay", invoice="2222", memo="!"), call("pay", invoice="1111", memo="!")]
    async with world.serve(agent(script(*turns), tools=[pay])) as client:
        reply, [held] = await say(client, world.session, "Pay.")
        await reply.confirm(held.id, happened=True)
        await reply.result()
        reply = await client.regenerate(world.session)
        [held] = (await reply.wait()).pending
        await reply.confirm(held.id)
        await reply.wait()
    assert pay.runs == ["1111", "2222", "2222!"]


async def test_a_reused_call_id_in_a_fork_lifts_no_hold(world):
    pay, look = payer(), recorder("look", read_only=True, permission="allow")
    turns = call("pay"), "Paid.", call("look"), "Looked.", "Hello.", call("pay")
    async with world.serve(agent(script(*turns), tools=[pay, look])) as client:
        await say(client, world.session, "Pay.")
        first = (await client.history(world.session))[0].id
        fork = await client.fork(world.session, before=first)
        await say(client, fork.id, "Look.")
        await say(client, fork.id, "Hi.")
        await (await client.regenerate(fork.id)).wait()
    assert pay.runs == ["7"]


async def test_settling_does_not_start_a_call_whose_card_has_an_unread_message(world):
    pay = payer(OutcomeUnknown(), permission="ask", concurrency_safe=True)
    helper = agent([call("pay"), call("pay", invoice="8")], "Done.", "Done.", tools=[pay])
    async with world.serve(helper) as client:
        reply, _ = await say(client, world.session, "Pay.")
        await reply.confirm("call_1")
        await until(client.unsettled)
        await reply.confirm("call_2")
        await reply.wait()
        await client.start("helper", "Do not pay 8!", session=world.session, on_busy="steer")
        assert (await client.pending(world.session))[0].unread
        await client.settle(world.session, "call_1", happened=False)
        await reply.wait()
    assert pay.runs == ["7"]


async def test_a_subject_that_is_a_number(world):
    runs = []

    @tool(permission="allow", subject=["account", "euros"])
    async def pay(account: str, euros: float, memo: str = "") -> str:
        runs.append(euros)
        raise TimeoutError

    turns = call("pay", account="a", euros=10), call("pay", account="a", euros=10.0, memo="retry")
    async with world.serve(agent(*turns, "Done.", tools=[pay])) as client:
        await say(client, world.session, "Pay.")
    assert runs == [10]


async def test_erasing_leaves_no_input_on_a_forks_card(world):
    pay = payer(OutcomeUnknown("cause-secret"))
    async with world.serve(agent(obey, tools=[pay])) as client:
        await say(client, world.session, " ")
        fork = await client.fork(world.session)
        await say(client, world.session, "secret-7")
        await say(client, fork.id, "8")
        await client.delete(world.session)
        [held] = await client.pending(fork.id)
        assert "secret" not in repr(held) and held.held_by[0].status == "may_have_happened"


async def test_a_fork_for_another_owner_sees_no_later_call(world):
    pay = payer(OutcomeUnknown())
    async with world.serve(agent(obey, tools=[pay])) as client:
        await (await client.start("helper", " ", session=world.session, owner="al")).wait()
        fork = await client.fork(world.session, owner="bob")
        await say(client, world.session, "als-iban")
        _, waiting = await say(client, fork.id, "8")
        assert waiting[0].is_held and "als-iban" not in repr(waiting)


async def test_regenerate_after_a_command_that_paid_and_then_failed(world, tmp_path):
    turns = call("shell", command="echo paid >> ledger; kill -9 $$"), "Done."
    helper = agent(*turns, tools=workspace_tools(), working_directories=[tmp_path], mode="bypass")
    async with world.serve(helper) as client:
        await say(client, world.session, "Pay.")
        await (await client.regenerate(world.session)).wait()
    assert (tmp_path / "ledger").read_text() == "paid\n"


@both_stores
async def test_the_payment_of_a_sub_agent_that_never_answered_holds_its_parents(world):
    pay = payer()
    clerk = agent(call("pay"), name="clerk", tools=[pay], max_iters=1)
    turns = call("clerk", task="Pay."), call("pay", memo="!"), "Done.", call("pay", memo="?")
    async with world.serve(agent(script(*turns), tools=[pay, clerk.as_tool()])) as client:
        reply, [held] = await say(client, world.session, "Pay.")
        await reply.deny(held.id)
        await reply.result()
        _, [in_fork] = await say(client, (await client.fork(world.session)).id, "Pay.")
    assert (pay.runs, held.is_held, in_fork.is_held) == (["7"], True, True)
