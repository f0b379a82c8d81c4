"""One reply, handed from agent to agent."""

import pytest
from pydantic import BaseModel

from perdure import ConfigurationError, Middleware, PermissionRule, Usage, Worker
from perdure.testing import ScriptedModel, call
from tests.support.common import (
    agent,
    both_executions,
    both_stores,
    events_of,
    recorder,
    results_of,
)


@both_stores
@both_executions
async def test_the_reply_goes_on_as_the_new_agent(world, execution):
    refund, lookup = recorder("refund", permission="allow"), recorder("lookup", read_only=True)
    turns = (None, [call("refund"), call("lookup")], "refunded", "anything else?")
    billing = agent(*turns, name="billing", system_prompt="Bill.", tools=[refund])
    triage = agent(
        [call("transfer_to_billing"), call("lookup"), call("refund")],
        name="triage",
        system_prompt="Sort.",
        tools=[lookup],
        handoffs=[billing],
        execution=execution,
    )
    async with world.serve(triage) as client:
        reply = await client.start("triage", "my money")
        result = await reply.result()
        assert (result.text, result.handed_to) == ("refunded", "billing")
        [handoff] = [event for event in await events_of(reply) if event.type == "HANDOFF"]
        assert (handoff.from_agent, handoff.to_agent) == ("triage", "billing")
        states = [one.state for one in (await results_of(client, reply.session)).values()]
        assert states == ["success", "error", "error", "success", "error"]
        assert (refund.runs, lookup.runs) == ([""], [])
        request = billing.model.requests[0]
        assert (request.system_prompt, [tool.name for tool in request.tools]) == (
            "Bill.",
            ["refund"],
        )
        info = await client.session(reply.session)
        assert (info.agent, info.agent_for("triage")) == ("billing", "billing")
        assert {row.agent for row in await client.usage(by="agent")} == {"triage", "billing"}
        run = await client.temporal.get_workflow_handle(reply.session).describe()
        assert run.search_attributes["PerdureAgent"] == ["billing"]


async def test_the_new_agents_mode_and_rules_hold(world):
    pay, wipe = recorder("pay"), recorder("wipe", permission="allow")
    never = PermissionRule(tool_name="wipe", behavior="deny")
    turns = (None, [call("wipe"), call("pay")], "done")
    strict = agent(*turns, name="strict", tools=[pay, wipe], rules=[never])
    lax = agent(call("transfer_to_strict"), tools=[pay, wipe], mode="bypass", handoffs=["strict"])
    async with world.serve(lax, strict) as client:
        reply = await client.start("helper", "go")
        [asking] = (await reply.wait()).pending
        assert (asking.name, asking.agent, pay.runs, wipe.runs) == ("pay", "strict", [], [])


async def test_two_that_hand_back_and_forth_end_at_the_first_ones_max_iters(world):
    ping = agent(lambda _: call("transfer_to_pong"), name="ping", handoffs=["pong"], max_iters=5)
    pong = agent(lambda _: call("transfer_to_ping"), name="pong", handoffs=[ping], max_iters=500)
    async with world.serve(ping, pong) as client:
        result = await (await client.start("ping", "go")).result()
    assert result.finished_reason == "exceed_max_iters"
    assert len(ping.model.requests) + len(pong.model.requests) == 5


async def test_the_budget_still_counts(world):
    spend = Usage(input_tokens=60, output_tokens=0)
    look = recorder("look", read_only=True)
    second = agent(lambda _: [call("look"), spend], name="second", tools=[look])
    first = agent([call("transfer_to_second"), spend], handoffs=[second], token_budget=100)
    async with world.serve(first) as client:
        result = await (await client.start("helper", "go")).result()
    assert (result.finished_reason, len(second.model.requests)) == ("exceed_token_budget", 1)


async def test_the_output_has_the_last_agents_type(world):
    class Invoice(BaseModel):
        cents: int

    billing = agent(None, call("final_answer", cents=5), name="billing", output_type=Invoice)
    triage = agent(call("transfer_to_billing"), handoffs=[billing], output_type=list[str])
    async with world.serve(triage), world.connect() as client:
        assert (await (await client.start(triage, "go")).result()).output == Invoice(cents=5)


async def test_regenerating_undoes_the_handoff_and_resuming_keeps_it(world):
    billing = agent(None, call("pay"), "paid", name="billing", tools=[recorder()])
    triage = agent(call("transfer_to_billing"), name="triage", handoffs=[billing])
    async with world.serve(triage) as client:
        reply = await client.start("triage", "go")
        await reply.wait()
        await reply.interrupt()
        assert await client.agent_to_resume(reply.session) == "billing"
        assert await client.agent_to_resume(reply.session, regenerate=True) == "triage"
        await (await client.regenerate(reply.session)).wait()
        assert len(triage.model.requests) == 2


async def test_a_sub_agent_hands_off_its_own_task_only(world):
    expert = agent(None, "42", name="expert")
    clerk = agent(call("transfer_to_expert"), name="clerk", handoffs=[expert])
    async with world.serve(agent(call("clerk", task="?"), "ok", tools=[clerk.as_tool()])) as client:
        reply = await client.start("helper", "go")
        assert (await reply.result()).handed_to is None
        assert (await results_of(client, reply.session))["call_1"].output == "42"
        assert (await client.session(reply.session)).agent == "helper"


async def test_the_new_agent_is_configured_for_the_reply(world):
    def for_owner(base, ctx):
        return base.replace(model=ScriptedModel(None, f"hello {ctx.owner}"))

    billing = agent(name="billing", configure=for_owner)
    async with world.serve(agent(call("transfer_to_billing"), handoffs=[billing])) as client:
        assert (
            await (await client.start("helper", "hi", owner="ana")).result()
        ).text == "hello ana"


async def test_a_handoff_to_nobody_is_refused_before_anything_starts(world):
    async with world.connect() as client:
        with pytest.raises(ConfigurationError, match=r"handoff to 'biling'.*billing"):
            Worker(client, [agent(handoffs=["biling"]), agent(name="billing")])
    for wrong in ([3], [""], ["no spaces"], "billing"):
        with pytest.raises(ConfigurationError, match="handoffs"):
            agent(handoffs=wrong)


async def test_each_agents_hooks_run_once_and_one_can_refuse_the_handoff(world):
    seen = []

    class Hooks(Middleware):
        def __init__(self, name):
            self.name = name

        async def on_reply_start(self, ctx):
            if self.name == "guard" and ctx.owner != "staff":
                raise PermissionError("staff only")
            seen.append(f"start {self.name}")

        async def on_reply_end(self, ctx, result):
            seen.append(f"end {self.name}")

    audit = Hooks("audit")
    back = agent(None, "inside", name="back", middleware=[audit, Hooks("guard")])
    front = agent(
        call("transfer_to_back"), "outside", handoffs=[back], middleware=[audit, Hooks("front")]
    )
    async with world.serve(front) as client:
        assert (await (await client.start("helper", "go", owner="staff")).result()).text == "inside"
        names = ["audit", "front", "guard"]
        assert seen == [f"start {n}" for n in names] + [f"end {n}" for n in names[::-1]]
        reply = await client.start("helper", "go", owner="guest")
        assert (await reply.result()).text == "outside"
        assert "staff only" in (await results_of(client, reply.session))["call_1"].output
