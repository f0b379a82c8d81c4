"""Answers that race, repeat, come late or come in the wrong order."""

import asyncio

import pytest

from perdure import InputRefused, PermissionDecision, PermissionRule, Tool
from perdure.testing import call
from tests.support.common import agent, both_stores, first, recorder, results_of, status_of, until


def two_gated(pay):
    return agent([call("pay", x="A"), call("pay", x="B")], "Done.", "Again.", tools=[pay])


async def test_approve_b_then_deny_a_and_only_b_runs(world):
    pay = recorder(concurrency_safe=True)
    async with world.serve(two_gated(pay)) as client:
        reply = await client.start("helper", "go", session=world.session)
        await reply.wait()
        assert await reply.confirm("call_2", by="first") == "accepted"
        assert await reply.deny("call_1", reason="too much", by="second") == "accepted"
        await reply.result()
        results, audit = await results_of(client, world.session), await client.calls(world.session)

    assert pay.runs == ["B"]
    assert (results["call_1"].state, "too much" in results["call_1"].text) == ("denied", True)
    assert [(c.decisions[0].verdict, c.decisions[0].by) for c in audit] == [
        ("denied", "second"),
        ("approved", "first"),
    ]


async def test_an_approval_for_an_earlier_reply_is_refused(world):
    pay = recorder()
    helper = agent(call("pay", x="old"), call("pay", x="new"), tools=[pay])
    async with world.serve(helper) as client:
        old = await client.start("helper", "go", session=world.session)
        await old.wait()
        await old.interrupt()
        new = await client.start("helper", "again", session=world.session)
        await new.wait()

        with pytest.raises(InputRefused, match="has ended"):
            await old.confirm("call_1")
        with pytest.raises(InputRefused, match="no such call"):
            await new.confirm("call_1")
        handle = client.temporal.get_workflow_handle(world.session)
        await handle.signal("confirm", {"call_id": "call_2", "confirmed": True, "reply_id": old.id})
        assert old.id in (await first(new, "INPUT_REFUSED")).reason
    assert pay.runs == []


@both_stores
async def test_of_two_clients_answering_at_once_one_wins(world):
    pay = recorder()
    helper = agent(call("pay"), "Done.", tools=[pay])
    async with world.serve(helper), world.connect() as one, world.connect() as two:
        approvals = 0
        for round in range(4):
            session = f"{world.session}-{round}"
            await (await one.start("helper", "go", session=session)).wait()
            yes, no = await one.reply(session), await two.reply(session)
            outcomes = await asyncio.gather(
                yes.confirm("call_1"), no.deny("call_1"), return_exceptions=True
            )
            await yes.result()

            assert sorted(type(outcome).__name__ for outcome in outcomes) == ["InputRefused", "str"]
            approvals += (approved := isinstance(outcomes[0], str))
            [result] = (await results_of(one, session)).values()
            assert (result.state, len(pay.runs)) == ("success" if approved else "denied", approvals)


async def test_an_approved_call_does_not_wait_for_a_slow_sibling(world):
    pay, release = recorder(concurrency_safe=True), asyncio.Event()

    class Slow(Tool):
        async def run(self, ctx, input):
            await release.wait()

    slow = Slow("slow", "", {}, read_only=True)
    async with world.serve(
        agent([call("slow"), call("pay")], "Done.", tools=[slow, pay])
    ) as client:
        reply = await client.start("helper", "go", session=world.session)
        await reply.confirm((await first(reply, "REQUIRE_USER_CONFIRM")).tool_calls[0].id)
        await until(lambda: pay.runs)
        assert (await status_of(client, world.session))["status"] == "running"
        release.set()
        assert (await reply.result()).text == "Done."


async def test_an_answer_for_a_call_in_flight_is_held_until_it_asks(world):
    checking, release, runs = asyncio.Event(), asyncio.Event(), []

    class Hesitant(Tool):
        async def check_permissions(self, input, context):
            checking.set()
            await release.wait()
            return PermissionDecision("ask")

        async def run(self, ctx, input):
            runs.append(input)

    async with world.serve(agent(call("t"), "Done.", tools=[Hesitant("t", "", {})])) as client:
        reply = await client.start("helper", "go", session=world.session)
        await checking.wait()
        handle = client.temporal.get_workflow_handle(world.session)
        await handle.signal("confirm", {"call_id": "call_1", "confirmed": True})
        assert (await status_of(client, world.session))["refusals"] == []
        release.set()

        assert (await reply.result()).text == "Done."
    assert runs == [{}]


async def test_an_edit_is_what_the_tool_the_transcript_and_the_model_see(world):
    pay = recorder()
    helper = agent(call("pay", x="100"), "Done.", tools=[pay])
    async with world.serve(helper) as client:
        reply = await client.start("helper", "go", session=world.session)
        await reply.wait()
        await reply.confirm("call_1", input={"x": "10"})
        await reply.result()
        [_, message], [audit] = (
            await client.history(world.session),
            await client.calls(world.session),
        )

    assert pay.runs == ["10"]
    assert message.content[0].input == '{"x": "10"}'
    assert helper.model.requests[-1].messages[-1].content[0].input == '{"x": "10"}'
    assert audit.decisions[0].replaced_input == '{"x": "100"}'


async def test_remembered_rules_leave_asking_calls_asking_and_stay_in_their_session(world):
    pay = recorder(concurrency_safe=True)
    helper = agent([call("pay"), call("pay")], call("pay"), call("mail"), "Done.", tools=[pay])
    helper.tools += (mail := recorder("mail", permission="allow"),)
    async with world.serve(helper) as client:
        reply = await client.start("helper", "go", session=world.session)
        await reply.wait()
        no_mail = PermissionRule(tool_name="mail", behavior="deny")
        await reply.confirm("call_1", remember=True, rules=[no_mail])
        assert [c.id for c in (await reply.wait()).pending] == ["call_2"]
        await reply.confirm("call_2")
        await reply.result()

        assert (len(pay.runs), mail.runs) == (3, [])
        assert await (await client.start("helper", "go")).wait() == "parked"


async def test_stop_on_reject_lets_the_concurrent_batch_settle_first(world):
    pay = recorder(concurrency_safe=True)
    helper = agent([call("pay", x="A"), call("pay", x="B")], tools=[pay], stop_on_reject=True)
    async with world.serve(helper) as client:
        reply = await client.start("helper", "go", session=world.session)
        await reply.wait()
        await reply.deny("call_1")
        assert await reply.wait() == "parked"
        await reply.confirm("call_2")

        assert (await reply.result()).finished_reason == "rejected"
    assert pay.runs == ["B"]
