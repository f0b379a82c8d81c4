"""Agent(output_type=...)."""

import pytest
from pydantic import BaseModel, field_validator

from perdure import Agent
from perdure.testing import call
from tests.providers.servers import APIS, Answer, Call, FakeProvider
from tests.support.common import agent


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
    attempts = [Answer(calls=[Call("final_answer", {"cents": n})]) for n in ("5", 150, 200)]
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
