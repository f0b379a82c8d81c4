"""No rule fails open."""

import pytest

from perdure import (
    ConfigurationError,
    InputRefused,
    PermissionDecision,
    PermissionRule,
    Tool,
    Toolset,
)
from perdure.testing import call
from tests.support.common import agent, both_executions, recorder, results_of


def rule(tool_name, behavior="deny", content=None):
    return PermissionRule(tool_name=tool_name, behavior=behavior, rule_content=content)


class Listed(Toolset):
    def __init__(self, *tools):
        self._tools = tools

    async def tools(self):
        return self._tools


class Judging(Tool):
    def __init__(self):
        super().__init__("bank_wire", "", {}, permission="allow")

    def match_rule(self, rule, input, context):
        return input.get("x") == rule.rule_content

    def run(self, ctx, input):
        return "wired"


@pytest.mark.parametrize("behavior", ["deny", "ask", "allow"])
def test_a_rule_that_can_never_match_is_refused(behavior):
    for name in ("pya", "Pay", "pay ", "bank_*"):
        with pytest.raises(ConfigurationError, match=r"names none of its tools \(pay\)"):
            agent(tools=[recorder()], rules=[rule(name, behavior)])
    with pytest.raises(ConfigurationError, match="which that tool cannot judge"):
        agent(tools=[recorder()], rules=[rule("pay", behavior, "x=1")])


def test_a_rule_may_name_what_a_sub_agent_has_or_what_is_known_only_later():
    clerk = agent(name="clerk", tools=[recorder()], handoffs=[agent(tools=[Judging()])])
    rules = [rule("pay"), rule("bank_wire", content="1"), rule("clerk"), rule("read_offloaded")]
    assert agent(tools=[clerk.as_tool()], rules=rules).rules == rules
    for later in ({"tools": [Listed()]}, {"configure": lambda agent, ctx: agent}):
        assert agent(rules=rules, **later).rules == rules
        assert agent(tools=[agent(name="clerk", **later).as_tool()], rules=rules).rules == rules


@pytest.mark.parametrize(
    ("behavior", "state"), [("deny", "denied"), ("ask", "asking"), ("allow", "asking")]
)
async def test_a_rule_that_a_tool_cannot_judge_never_lets_it_run(world, behavior, state):
    pay = recorder(permission="ask" if behavior == "allow" else "allow")
    helper = agent(call("pay"), "Done.", tools=[Listed(pay)], rules=[rule("pay", behavior, "x=1")])
    async with world.serve(helper) as client:
        await (await client.start("helper", "Pay.", session=world.session)).wait()
        [audit] = await client.calls(world.session)
    assert (audit.result or audit.state, pay.runs) == (state, [])


async def test_a_star_covers_many_tools_and_an_unmatched_name_is_logged_once(world, caplog):
    tools = Listed(
        Judging(), *(recorder(name, permission="allow") for name in ("bank_pay", "mail"))
    )
    turn = [call("bank_wire", x="1"), call("bank_wire", x="2"), call("bank_pay"), call("mail")]
    helper = agent(turn, "Done.", tools=[tools], rules=[rule("bank_*", content="1"), rule("mial")])
    async with world.serve(helper) as client:
        await (await client.start("helper", "Pay.", session=world.session)).result()
        states = [result.state for result in (await results_of(client, world.session)).values()]

    assert states == ["denied", "success", "denied", "success"]
    [warning] = [line for line in caplog.messages if "names none of the tools" in line]
    assert "deny rule for 'mial'" in warning


@both_executions
@pytest.mark.parametrize("source", ["rule", "tool", "mode", "parent"])
async def test_a_denial_that_is_deployed_while_a_call_waits_outranks_its_approval(
    world, execution, source
):
    def deployed(source=None):
        closed = PermissionDecision("deny", "The books are closed.")
        pay = recorder(permission=closed if source == "tool" else "ask")
        rules = {source: [rule("pay")]}
        options = {
            "rules": rules.get("rule", []),
            "mode": "explore" if source == "mode" else "default",
        }
        clerk = agent(
            call("pay"), "Done.", name="clerk", tools=[pay], execution=execution, **options
        )
        turns = call("clerk", task="Pay."), "Done."
        return agent(*turns, tools=[clerk.as_tool()], rules=rules.get("parent", [])), pay

    async with world.serve(deployed()[0]) as client:
        [waiting] = (
            await (await client.start("helper", "Go.", session=world.session)).wait()
        ).pending

    helper, pay = deployed(source)
    async with world.serve(helper) as client:
        reply = await client.reply(world.session)
        await reply.confirm(waiting.id, by="mo")
        await reply.result()
        [answered] = await client.answered()

    assert (pay.runs, answered.result, answered.decisions[0].verdict) == ([], "denied", "approved")
    assert answered.overruled == {
        "tool": "The books are closed.",
        "mode": "The agent's mode or its tool denies it.",
    }.get(source, "A deny rule covers pay.")


async def test_an_answer_cannot_carry_a_misspelt_deny_rule(world):
    pay, mail = recorder("pay", permission="allow"), recorder("mail")
    clerk = agent(call("pay"), "Done.", name="clerk", tools=[pay])
    helper = agent(call("mail"), call("clerk", task="Pay."), "Done.", tools=[mail, clerk.as_tool()])
    async with world.serve(helper) as client:
        reply = await client.start("helper", "Go.", session=world.session)
        [asked] = (await reply.wait()).pending
        with pytest.raises(InputRefused, match="deny rule for 'pya' names no tool"):
            await reply.confirm(asked.id, rules=[rule("pya")])
        await reply.confirm(asked.id, rules=[rule("pay"), rule("bank_*")])
        await reply.result()
    assert (len(mail.runs), len(pay.runs)) == (1, 0)
