"""Why a call waits, for whom, and how much an answer with only some roles may give."""

import pytest

from perdure import InputRefused, OutcomeUnknown, PermissionDecision, PermissionRule, Tool, tool
from perdure.testing import call
from tests.support.common import agent, both_stores, first, recorder, until

SCHEMA = {"type": "object", "properties": {"cents": {"type": "integer"}}, "required": ["cents"]}


class Refund(Tool):
    def __init__(self):
        super().__init__("refund", "", SCHEMA, answered_by="clerk")
        self.paid = []

    async def check_permissions(self, input, context):
        if input["cents"] < 0:
            return PermissionDecision("deny", "That is a charge.")
        if input["cents"] > 100:
            return PermissionDecision("ask", "It is large.", answered_by="manager")
        return PermissionDecision("ask")

    def run(self, ctx, input):
        self.paid.append(input["cents"])


@both_stores
async def test_a_waiting_call_says_why_and_for_whom(world):
    tools = [
        Refund(),
        recorder(),
        recorder("mail", permission="allow"),
        recorder("x", external=True),
    ]
    turn = [
        call("refund", cents=500),
        call("refund", cents=5),
        call("pay"),
        call("mail"),
        call("x"),
    ]
    ask = PermissionRule(tool_name="mail", behavior="ask")
    async with world.serve(agent(turn, tools=tools, rules=[ask], answered_by="owner")) as client:
        reply, seen = await client.start("helper", "go", owner="al", labels={"a": "b"}), []
        for _ in range(4):
            seen += (await reply.wait()).pending
            await reply.deny(seen[-1].id)
        seen += (await reply.wait()).pending
        event = await first(reply, "REQUIRE_USER_CONFIRM")
        info = await client.session(reply.session)

    assert [(waiting.answered_by, waiting.reason) for waiting in seen] == [
        ("manager", "It is large."),
        ("clerk", "No rule allows this call without approval."),
        ("owner", "No rule allows this call without approval."),
        ("owner", "An ask rule covers mail."),
        ("owner", None),
    ]
    large = seen[0]
    assert (large.agent, large.owner, large.labels) == ("helper", "al", {"a": "b"})
    assert (large.input_schema, large.suggested_rules[0].tool_name) == (SCHEMA, "refund")
    assert abs((large.since - event.created_at).total_seconds()) < 60
    assert (event.reason, event.answered_by) == ("It is large.", "manager")
    assert info.answered_by == ("clerk", "manager", "owner")


@both_stores
async def test_an_edit_gives_no_more_than_its_authors_roles(world):
    refund = Refund()
    async with world.serve(agent(call("refund", cents=5), "Done.", tools=[refund])) as client:
        await (reply := await client.start("helper", "go")).wait()
        for cents, code in [(500, "forbidden"), (-1, "forbidden"), ("many", "invalid_edit")]:
            with pytest.raises(InputRefused) as refused:
                await reply.confirm("call_1", input={"cents": cents}, roles=["clerk"])
            assert refused.value.code == code
        await reply.confirm("call_1", input={"cents": 500}, roles=["clerk", "manager"])
        await reply.result()
    assert refund.paid == [500]


async def test_a_remembered_rule_lifts_only_asks_for_its_authors_roles(world):
    refund, turns = Refund(), [call("refund", cents=cents) for cents in (5, 6, 500)]
    async with world.serve(agent(*turns, tools=[refund])) as client:
        await (reply := await client.start("helper", "go")).wait()
        await reply.confirm("call_1", remember=True, roles=["clerk"])
        [waiting] = (await reply.wait()).pending
    assert (refund.paid, waiting.answered_by) == ([5, 6], "manager")


async def test_a_refused_answer_has_a_code(world):
    tools = [recorder(), recorder("hasty", confirm_timeout=0.01)]
    turn = [call("hasty"), call("pay"), call("pay")]
    async with world.serve(agent(turn, "Done.", tools=tools)) as client:
        reply = await client.start("helper", "go")

        async def code_of(answer):
            with pytest.raises(InputRefused) as refused:
                await answer
            return refused.value.code

        async def second_waits():
            return [waiting.id for waiting in await client.pending()] == ["call_2"]

        await until(second_waits)
        assert await code_of(reply.confirm("call_1")) == "expired"
        assert await code_of(reply.confirm("call_3")) == "not_waiting"
        assert await code_of(reply.confirm("nope")) == "no_such_call"
        assert await code_of(reply.submit("call_2", "x")) == "wrong_kind"
        assert await code_of(reply.confirm("call_2", rerun=1)) == "wrong_rerun"
        assert await code_of(client.start("helper", "x", session=reply.session)) == "session_busy"
        assert await code_of(client.start("nobody", "x")) == "unknown_agent"
        await reply.confirm("call_2")
        assert await code_of(reply.deny("call_2")) == "already_answered"
        await reply.interrupt()
        await reply.result()
        assert await code_of(reply.deny("call_2")) == "already_answered"


async def test_an_answer_that_names_a_version_fits_no_later_wait(world):
    @tool(on_unknown="ask")
    async def pay() -> str:
        """Pay."""
        raise OutcomeUnknown("the line went dead")

    async with world.serve(agent(call("pay"), "Done.", tools=[pay])) as client:
        reply = await client.start("helper", "Pay", session=world.session)
        [seen] = (await reply.wait()).pending
        await reply.confirm(seen.id)
        [again] = (await reply.wait()).pending
        # As a plain signal, it is judged by the worker, like one that was overtaken on its way.
        denial = {"call_id": seen.id, "confirmed": False, "version": seen.version}
        await client.temporal.get_workflow_handle(world.session).signal("confirm", denial)
        assert (await first(reply, "INPUT_REFUSED")).code == "call_changed"
        assert await reply.answer([denial | {"version": again.version}]) == "accepted"
