"""What all three adapters make of a response."""

import json

import pytest

from perdure.models import TextChunk, Usage
from perdure.models.http.response_reader import REFUSED
from tests.models.servers import Answer, Call
from tests.models.support import HELLO, ask, assistant, request_for, streamed_or_not


@streamed_or_not
async def test_thinking_text_and_calls_make_a_round_trip(server, make, api, stream):
    calls = [Call("add", {"a": 1}, "one"), Call("add", {"a": 2}, "two")]
    server.add(Answer("Let me add.", calls, thinking="Two sums here."), "Three.")
    model = make(api, stream=stream)

    first = await ask(model)
    second = await ask(model, HELLO, assistant(*first.answered))

    assert [block.type for block in first.blocks] == ["thinking", "text", "tool_call", "tool_call"]
    assert (first.thinking, first.text, first.stop) == ("Two sums here.", "Let me add.", None)
    assert [Call(c.name, json.loads(c.input), c.id) for c in first.calls] == calls
    assert second.text == "Three."
    sent = server.requests[1]
    assert (sent.system, sent.tools, sent.body["stream"]) == ("Be brief.", ["add"], stream)
    assert (sent.texts("user"), sent.texts("assistant")) == (["Hello"], ["Let me add."])
    assert (sent.calls, sent.results) == (calls, {"one": "2", "two": "2"})
    assert "Two sums here." in json.dumps(sent.messages)


async def test_text_arrives_before_the_response_ends(server, make, api):
    server.add(Answer("One two three", stall_after=1))
    model = make(api)
    texts = []
    async for chunk in model.generate(request_for(model)):
        if isinstance(chunk, TextChunk) and chunk.text:
            texts.append(chunk.text)
            server.release()
    assert texts == ["One ", "two ", "three"]


@streamed_or_not
async def test_input_tokens_include_the_cache(server, make, api, stream):
    server.add(Answer("Hi", usage=(100, 7, 60, 30)))
    usage = (await ask(make(api, stream=stream))).usage
    assert usage == Usage(
        input_tokens=100, output_tokens=7, cached_tokens=60, cache_write_tokens=30
    )


@streamed_or_not
async def test_the_output_limit_stops_the_turn(server, make, api, stream):
    server.add(Answer(calls=[Call("add", '{"n": 12, "path": "/tm')], stop="length"))
    outcome = await ask(make(api, stream=stream))
    assert outcome.stop == "length"
    if stream:
        assert outcome.calls[0].input == '{"n": 12, "path": "/tm'


@pytest.mark.parametrize(
    ("api", "reason"),
    [("anthropic", "model_context_window_exceeded"), ("openai-responses", "max_messages")],
)
async def test_other_truncations_stop_the_turn(server, make, api, reason):
    server.add(Answer(calls=[Call("add")], stop=reason))
    assert (await ask(make(api))).stop == "length"


@streamed_or_not
async def test_a_refusal_has_its_text_or_an_explanation(server, make, api, stream):
    server.add(Answer("I will not.", stop="refusal"), Answer(stop="refusal"))
    model = make(api, stream=stream)
    spoken, silent = await ask(model), await ask(model)
    assert (spoken.text, spoken.stop) == ("I will not.", "refusal")
    assert (silent.text, silent.stop) == (REFUSED, "refusal")


@streamed_or_not
async def test_calls_that_share_an_id_stay_apart(server, make, api, stream):
    server.add(Answer(calls=[Call("add", {"a": 1}, "same"), Call("add", {"a": 2}, "same")]), "Ok")
    model = make(api, stream=stream)
    outcome = await ask(model)
    await ask(model, HELLO, assistant(*outcome.answered))
    sent = server.requests[1].calls
    assert [(call.id, call.input["a"]) for call in sent] == [("same", 1), (outcome.calls[1].id, 2)]
