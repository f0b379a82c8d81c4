"""A turn that is not a whole answer says so, and events and requests say what really happened."""

import json
from dataclasses import replace

import pytest
from pydantic import BaseModel

from perdure import Agent, Draft, Middleware
from perdure.models import ModelError, TextChunk
from perdure.store.replies import turns
from perdure.testing import ScriptedModel, call
from tests.models.servers import APIS, Answer, Call, FakeProvider
from tests.support.common import agent, events_of, recorder, results_of

every_api = pytest.mark.parametrize("api", APIS)


class Total(BaseModel):
    cents: int


async def run(world, helper):
    async with world.serve(helper) as client:
        reply = await client.start(helper.name, "go", session=world.session)
        events, draft = await events_of(reply), Draft()
        for event in events:
            draft.add(event)
        result, history = await reply.result(), await client.history(world.session)
    assert (draft.text, draft.message.usage) == (
        "".join(m.text for m in history if m.role == "assistant"),
        result.usage,
    )
    return result, events


def of_type(events, type):
    return [event for event in events if event.type == type]


@every_api
@pytest.mark.parametrize("stop", ["length", "refusal", None])
async def test_a_turn_that_is_cut_off_or_a_refusal_says_so(world, api, stop):
    with FakeProvider(Answer("The total is $1", stop=stop)) as server:
        result, events = await run(world, Agent("a", model=server.model(api)))
    assert (result.finished_reason, result.text) == ("completed", "The total is $1")
    assert [result.stop_reason, of_type(events, "MODEL_CALL_END")[0].stop_reason] == [stop, stop]


@every_api
@pytest.mark.parametrize(("second", "stop"), [("Paid.", None), ("", "empty")])
async def test_an_empty_turn_is_asked_for_once_more(world, api, second, stop):
    pay = recorder(permission="allow")
    with FakeProvider(Answer(calls=[Call("pay")]), Answer(" \n", thinking="Hm."), second) as server:
        helper = Agent("a", model=server.model(api), tools=[pay], max_iters=2, max_retries=0)
        result, events = await run(world, helper)
    assert (result.finished_reason, result.text, result.stop_reason) == ("completed", second, stop)
    assert of_type(events, "MODEL_CALL_END")[-1].stop_reason == stop
    assert (len(server.requests), result.usage.input_tokens, pay.runs) == (3, 30, [""])


@every_api
async def test_tagged_reasoning_before_json_is_thinking(world, api):
    with FakeProvider(Answer(["<thi", "nk>Hm.</th", "ink>\n", '{"cents": 5}'])) as server:
        result, events = await run(world, Agent("a", model=server.model(api), output_type=Total))
    assert (result.text, result.output) == ('{"cents": 5}', Total(cents=5))
    assert "".join(event.delta for event in of_type(events, "THINKING_BLOCK_DELTA")) == "Hm."


async def test_typed_output_is_not_read_from_a_turn_that_is_cut_off(world):
    with FakeProvider(Answer('{"cents": 1}', stop="length"), '{"cents": 125}') as server:
        result, _ = await run(world, Agent("a", model=server.model(), output_type=Total))
    assert (result.output, result.stop_reason) == (Total(cents=125), None)


class Changing(Middleware):
    def __init__(self, **changes):
        self.changes = changes

    def on_model_call(self, ctx, request, next):
        return next(replace(request, **self.changes))


@pytest.mark.parametrize("hiding", [{"tools": []}, {"tool_choice": "none"}])
async def test_events_name_the_model_that_ran_and_a_hidden_tool_does_not_run(world, hiding):
    pay, cheap = recorder(permission="allow"), ScriptedModel(call("pay"), "Ok", name="cheap")
    _, events = await run(world, agent(tools=[pay], middleware=[Changing(model=cheap, **hiding)]))
    assert [event.model_name for event in of_type(events, "MODEL_CALL_START")] == ["cheap"] * 2
    assert pay.runs == []
    assert "not offered" in cheap.requests[1].messages[-1].content[-1].text


async def test_middleware_may_fall_back_by_itself_or_answer_in_the_models_place(world):
    class Own(Middleware):
        async def on_model_call(self, ctx, request, next):
            if request.turn:
                yield TextChunk("Cached.")
                return
            try:
                await anext(next(request))
            except ModelError:
                async for chunk in next(replace(request, model=ScriptedModel(call("x"), name="b"))):
                    yield chunk

    result, events = await run(world, agent(ModelError("Down."), middleware=[Own()]))
    names = [event.model_name for event in of_type(events, "MODEL_CALL_START")]
    assert (result.text, names) == ("Cached.", ["scripted", "b", "scripted"])


@every_api
@pytest.mark.parametrize("city", ["Bergen", "Oslo"])
async def test_the_model_is_told_of_an_edit_and_the_stored_result_stays(world, api, city):
    ship = recorder("ship")
    with FakeProvider(Answer(calls=[Call("ship", '{"x":"Oslo"}', "c1")]), "One", "Two") as server:
        helper = Agent("a", model=server.model(api), tools=[ship])
        async with world.serve(helper) as client:
            reply = await client.start("a", "go", session=world.session)
            await reply.wait()
            await reply.confirm("c1", input={"x": city})
            await reply.result()
        async with world.serve(helper) as client:
            await (await client.start("a", "more", session=world.session)).result()
            assert (await results_of(client, world.session))["c1"].text == f"did {city}"

    for request in server.requests[1:]:
        told = request.results["c1"].removeprefix(f"did {city}")
        assert json.dumps(request.calls[0].input) == json.dumps({"x": city})
        assert ("A person changed" in told and '{"x":"Oslo"}' in told) == (city == "Bergen")


@pytest.mark.parametrize("stop", ["empty", "refusal", "length"])
async def test_typed_output_is_asked_for_twice_and_no_more(world, stop):
    answer = Answer("") if stop == "empty" else Answer("No", stop=stop)
    with FakeProvider(lambda _: answer) as server:
        result, _ = await run(world, Agent("a", model=server.model(), output_type=Total))
    assert (result.output, result.stop_reason, len(server.requests)) == (None, stop, 2)


async def test_a_turn_whose_commit_is_given_up_is_no_part_of_the_draft(world, monkeypatch):
    def failing(tx, *arguments):
        raise OSError("The disk has failed.")

    monkeypatch.setattr(turns, "commit", failing)
    async with world.serve(agent("Never stored.", max_retries=0)) as client:
        reply, draft = await client.start("helper", "Go.", session=world.session), Draft()
        async for event in reply.events():
            draft.add(event)
        assert [message.text for message in await client.history(world.session)] == ["Go."]
    assert draft.text == ""
