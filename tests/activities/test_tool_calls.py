"""Repairs, bound values and odd inputs, through whole replies."""

import logging
from decimal import Decimal
from functools import partial

import pytest

from perdure import Agent, InputRefused, Limits, ToolCallBlock, tool
from perdure.core.inputs import read_messages
from perdure.testing import call
from tests.support.common import agent, first, results_of

LONG = "1234567890.12345678901234567890"
SLIPPED = f'{{"amount": {LONG}, "parts": "2", "note": null}}'
REPAIRED = f'{{"amount": {LONG}, "parts": 2}}'


def pay(amount: Decimal, parts: int, note: str = "none") -> str:
    return f"{amount} {parts!r} {note}"


@pytest.mark.parametrize(
    ("edit", "output"),
    [
        (None, f"{LONG} 2 none"),
        ({"amount": Decimal(LONG + "1"), "parts": "3"}, f"{LONG}1 3 none"),
    ],
)
async def test_an_approver_and_the_tool_see_the_repaired_input(world, edit, output):
    async with world.serve(agent(call("pay", SLIPPED), "Done.", tools=[tool(pay)])) as client:
        reply = await client.start("helper", "go", session=world.session)
        [asking] = (await first(reply, "REQUIRE_USER_CONFIRM")).tool_calls
        [pending], [audited] = await client.pending(), await client.calls(world.session)
        blocks = (await client.history(world.session))[-1].content
        await reply.confirm(asking.id, input=edit)
        await reply.result()

        assert asking.input == pending.input == audited.input == REPAIRED
        assert [block.input for block in blocks if isinstance(block, ToolCallBlock)] == [SLIPPED]
        assert (await results_of(client, world.session))[asking.id].text == output


async def test_rules_and_an_external_executor_see_the_repaired_input(world):
    outside, judged = tool(pay, external=True), []
    outside.match_rule = lambda rule, input, context: judged.append(input["parts"])
    rule = {"tool_name": "pay", "rule_content": "many", "behavior": "deny"}
    async with world.serve(agent(call("pay", SLIPPED), tools=[outside], rules=[rule])) as client:
        reply = await client.start("helper", "go", session=world.session)
        [submitted] = (await first(reply, "REQUIRE_EXTERNAL_EXECUTION")).tool_calls
        await reply.interrupt()
    assert (submitted.input, judged) == (REPAIRED, [2])


async def test_a_bound_key_reaches_neither_the_model_nor_the_log(world, caplog):
    def fetch(key: str):
        raise PermissionError(f"{key} has expired")

    key = "sk-0123456789"
    helper = agent(call("fetch"), "Done.", tools=[tool(partial(fetch, key), permission="allow")])
    async with world.serve(helper) as client:
        await (await client.start("helper", "go", session=world.session)).result()
        [result] = (await results_of(client, world.session)).values()

    assert result.text == "PermissionError: *** has expired"
    assert "has expired" in caplog.text
    assert key not in caplog.text + repr(helper.model.requests)


CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        ({"role": "assistant", "content": "On it.", "tool_calls": [CALL]}, "tool_calls"),
        ({"role": "assistant", "tool_calls": [CALL]}, "tool_calls"),
        ({"role": "assistant", "content": "", "function_call": CALL["function"]}, "function_call"),
        ({"role": "user", "content": "5", "tool_call_id": "1"}, "tool_call_id"),
        ({"role": "tool", "content": "5"}, "the role tool"),
        ({"role": "assistant", "content": [{"type": "tool_use", "id": "1"}]}, "a tool_use block"),
        ({"type": "function_call_output", "output": "5"}, "a function_call_output block"),
        ({"role": "model", "parts": [{"functionCall": {"name": "f"}}]}, "functionCall"),
        ({"content": "", "additional_kwargs": {"tool_calls": [CALL]}}, "tool_calls"),
    ],
)
def test_another_runtimes_tool_calls_are_refused(message, cause):
    with pytest.raises(
        InputRefused, match=f"may not hold {cause}.*import_history, or describe the call"
    ):
        read_messages([{"role": "user", "content": "Hi"}, message], Limits())


def test_harmless_extra_keys_still_pass():
    extras = {"tool_calls": [], "function_call": None, "refusal": None, "type": "message"}
    message = {"role": "assistant", "content": "Hi", "metadata": {"tool_calls": 2}} | extras
    assert [read.text for read in read_messages(message, Limits())] == ["Hi"]


async def test_starting_an_agent_that_is_not_the_served_one_warns_once(world, caplog):
    served = agent("Served.")
    twin = Agent("helper", model=served.model, retry_delay=0.01)
    other = Agent("helper", model=served.model, retry_delay=0.01, system_prompt="Be brief.")
    async with world.serve(served) as client:
        for given in (served, twin, other, other):
            assert (await (await client.start(given, "go")).result()).text == "Served."

    [warning] = [r.getMessage() for r in caplog.records if r.levelno == logging.WARNING]
    assert "another name" in warning and "['system_prompt']" in warning
