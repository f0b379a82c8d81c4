"""Agent(output_type=...)."""

import json
from decimal import Decimal

import pytest
from pydantic import BaseModel, field_validator

from perdure import Agent
from perdure.testing import call
from tests.models.servers import APIS, Answer, Call, FakeProvider
from tests.support.common import agent, results_of


class Verdict(BaseModel):
    cents: int

    @field_validator("cents")
    @classmethod
    def is_whole_euros(cls, cents):
        if cents % 100:
            raise ValueError("round it to whole euros")
        return cents


@pytest.mark.parametrize("api", APIS)
async def test_invalid_answers_go_back_until_one_is_valid(world, api):
    attempts = [Answer(calls=[Call("final_answer", {"cents": n})]) for n in ("five", 150, 200)]
    with FakeProvider("Two euros, I think.", *attempts, "And?") as server:
        judge = Agent("judge", model=server.model(api), output_type=Verdict, mode="explore")
        async with world.serve(judge) as client, world.connect() as stranger:
            result = await (await client.start("judge", "go", session=world.session)).result()
            elsewhere = await stranger.reply(world.session)

            assert result.output == (await elsewhere.result(Verdict)).output == Verdict(cents=200)
            assert (await elsewhere.result()).output == {"cents": 200}

    assert "Call final_answer" in server.requests[1].texts()[-1]
    wrong_type, wrong_value = server.requests[3].results.values()
    assert ("'integer'" in wrong_type, "whole euros" in wrong_value) == (True, True)


async def test_an_answer_written_out_as_json_counts_too(world):
    async with world.serve(agent('```json\n{"cents": 100}\n```', output_type=Verdict)) as client:
        result = await (await client.start("helper", "go", session=world.session)).result()
    assert result.output == Verdict(cents=100)


async def test_invalid_answers_end_at_max_iters(world):
    helper = agent("No.", call("final_answer", cents=1), output_type=Verdict, max_iters=2)
    async with world.serve(helper) as client:
        result = await (await client.start("helper", "go", session=world.session)).result()
    assert (result.finished_reason, result.output) == ("exceed_max_iters", None)


LONG = "0.12345678901234567890123456789"


@pytest.mark.parametrize(
    ("output_type", "turn", "output", "stored"),
    [
        (list[Decimal], call("final_answer", f'{{"value": [{LONG}]}}'), [Decimal(LONG)], [LONG]),
        (Verdict | None, call("final_answer", value=None), None, None),
        (int, "```\n0\n```", 0, 0),
        ({"type": "array"}, call("final_answer", value="[]"), [], []),
    ],
)
async def test_any_type_comes_back_exactly_and_reaches_a_parent_as_json(
    world, output_type, turn, output, stored
):
    clerk = agent(turn, name="clerk", output_type=output_type)
    boss = agent(call("clerk", task="go"), "Done.", tools=[clerk.as_tool()])
    async with world.serve(boss) as client, world.connect() as stranger:
        reply = await client.start(clerk, "go")
        result, elsewhere = await reply.result(), await stranger.reply(reply.session)
        await (await client.start(boss, "go", session=world.session)).result()
        [delegated] = (await results_of(client, world.session)).values()

        assert (result.finished_reason, repr(result.output)) == ("completed", repr(output))
        assert (await elsewhere.result(output_type)).output == output
        assert (await elsewhere.result()).output == json.loads(delegated.text) == stored
