"""Whole replies through the real SDKs, against servers that reject what the real APIs reject."""

import asyncio
import json

import pytest

from perdure import Agent, DataBlock, Draft, ReplyFailed, tool
from perdure.models import Prices
from tests.models import wire
from tests.models.servers import APIS, Answer, Call, FakeProvider, HttpError, Raw
from tests.support.common import events_of, recorder, results_of

every_api = pytest.mark.parametrize("api", APIS)
FIELDS = ("task_overview", "current_state", "important_discoveries", "next_steps")
SUMMARY = Answer(calls=[Call("summary", dict.fromkeys((*FIELDS, "context_to_preserve"), "gist"))])


def helper(model, **options):
    return Agent("helper", model=model, retry_delay=0.01, **options)


async def ask(client, world, text="go"):
    return await (await client.start("helper", text, session=world.session)).result()


@every_api
async def test_a_thinking_tool_round_trip_with_images_and_cached_tokens(world, api):
    image = DataBlock.from_bytes(b"a picture", "image/png")
    drawing = DataBlock.from_bytes(b"a drawing", "image/png")
    draw = tool(lambda: ["Here:", drawing], name="draw", read_only=True)
    first = Answer(thinking="I should draw.", calls=[Call("draw")], usage=(100, 5, 80, 0))
    with FakeProvider(first, Answer("It is done.", usage=(120, 3, 100, 0))) as server:
        async with world.serve(helper(server.model(api), tools=[draw])) as client:
            result = await ask(client, world, ["Copy this.", image])

    sent = json.dumps(server.requests[1].body)
    assert result.text == "It is done."
    assert (result.usage.input_tokens, result.usage.cached_tokens) == (220, 180)
    assert all(part in sent for part in (image.source.data, drawing.source.data, "I should draw."))
    assert ("encrypted_content" in json.dumps(server.requests[1].messages)) == ("responses" in api)


@every_api
async def test_after_a_cancel_during_a_slow_tool_every_call_has_one_result(world, api):
    entered = asyncio.Event()

    @tool(permission="allow")
    async def slow():
        entered.set()
        await asyncio.Event().wait()

    with FakeProvider(Answer(calls=[Call("slow"), Call("slow")]), "Fine.") as server:
        async with world.serve(helper(server.model(api), tools=[slow])) as client:
            reply = await client.start("helper", "go", session=world.session)
            await entered.wait()
            await reply.cancel()
            assert (await ask(client, world, "and now?")).text == "Fine."

    assert len(server.requests[1].results) == 2


@every_api
async def test_an_interrupt_hangs_up_on_the_provider_and_leaves_a_usable_history(world, api):
    stalls = Answer("Some text", thinking="Half a thought", stall_after=2)
    with FakeProvider(stalls, "Fine.") as server:
        async with world.serve(helper(server.model(api))) as client:
            reply = await client.start("helper", "go", session=world.session)
            assert await asyncio.to_thread(server.stalled.wait, 60)
            await reply.interrupt()
            assert await asyncio.to_thread(server.hung_up.wait, 60)
            assert (await ask(client, world)).text == "Fine."


async def test_a_long_call_id_survives_a_fallback_to_another_provider(world):
    long_id, pay = "call_" + "x.y" * 12 + "zz", recorder(permission="allow")
    assert len(long_id) == 43
    primary = FakeProvider(
        Answer(thinking="Hm.", calls=[Call("pay", id=long_id)]), lambda _: HttpError(401)
    )
    with primary, FakeProvider(Answer(calls=[Call("pay")]), "Done.") as backup:
        agent = helper(
            primary.model("openai"), fallback_model=backup.model("anthropic"), tools=[pay]
        )
        async with world.serve(agent) as client:
            assert (await ask(client, world)).text == "Done."
            assert long_id in await results_of(client, world.session)

    assert backup.requests[0].calls[0].id == backup.requests[1].calls[0].id != long_id
    assert len(primary.requests) == 3


@every_api
async def test_a_call_of_a_turn_that_hit_the_output_limit_does_not_run(world, api):
    pay = recorder(permission="allow")
    cut = Answer(calls=[Call("pay", {"x": "whole"}), Call("pay", '{"x": "cu')], stop="length")
    with FakeProvider(cut, "Sorry.") as server:
        async with world.serve(helper(server.model(api), tools=[pay])) as client:
            await ask(client, world)

    assert pay.runs == []
    assert ["output limit" in text for text in server.requests[1].results.values()] == [True, True]


async def test_a_compatible_servers_quirks_round_trip(world):
    def chunk(delta, finish_reason=None):
        return {"choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}]}

    def piece(id, name, arguments, **extra):
        function = {"name": name, "arguments": arguments}
        return chunk({"tool_calls": [{"index": 0, "id": id, "function": function, **extra}]})

    stream = [
        chunk({"reasoning_content": "Pay it."}),
        piece("first", "pay", '{"x": ', extra_content={"signature": "s1"}),
        piece("", "", '"1"}'),
        chunk({}, "stop"),
    ]
    pay = recorder(permission="allow")
    with FakeProvider(Raw(stream), "Done.") as server:
        async with world.serve(helper(server.model("openai"), tools=[pay])) as client:
            await ask(client, world)

    turn = server.requests[1].messages[1]
    assert (pay.runs, turn["reasoning_content"]) == (["1"], "Pay it.")
    assert [(c["id"], c["extra_content"]) for c in turn["tool_calls"]] == [
        ("first", {"signature": "s1"})
    ]


@every_api
async def test_after_a_dropped_stream_and_a_503_the_answer_is_there_once(world, api):
    text = "one two three four five six"
    with FakeProvider(Answer(text, drop_after=4), HttpError(503), text) as server:
        async with world.serve(helper(server.model(api))) as client:
            reply = await client.start("helper", "go", session=world.session)
            events, draft = await events_of(reply), Draft()
            await reply.result()
            [_, message] = await client.history(world.session)
            history = await client.temporal.get_workflow_handle(world.session).fetch_history()

    timers = [e.timer_started_event_attributes.start_to_fire_timeout for e in history.events]
    assert sum(map(draft.add, events)) == 1
    assert draft.text == message.text == text
    assert [e.attempt for e in events if e.type == "MODEL_CALL_START"] == [1, 2, 3]
    first, second = filter(None, (timer.ToMilliseconds() for timer in timers))
    assert 10 <= first <= 15 and 20 <= second <= 30  # jitter adds up to half
    assert len(server.requests) == 3


@pytest.mark.parametrize(
    "error", [HttpError(401, "Bad key."), HttpError(429, "No credit.", "insufficient_quota")]
)
async def test_a_permanent_error_is_not_retried_and_names_its_cause(world, error):
    with FakeProvider(error) as server:
        async with world.serve(helper(server.model("openai"))) as client:
            with pytest.raises(ReplyFailed, match=error.message):
                await ask(client, world)
    assert len(server.requests) == 1


@pytest.mark.parametrize("change", [{"system_prompt": "New."}, {"tools": [recorder("other")]}, {}])
async def test_thinking_is_left_out_once_it_is_stale(world, change):
    with FakeProvider(Answer("One.", thinking="Secret plan."), "Two.") as server:
        for options in ({}, change):
            async with world.serve(helper(server.model("anthropic"), **options)) as client:
                await ask(client, world)
    assert ("Secret plan." in json.dumps(server.requests[1].body)) == (not change)


@every_api
async def test_the_providers_overflow_brings_one_compression(world, api):
    too_long = HttpError(400, "prompt is too long", "context_length_exceeded")
    thinks = Answer("One.", thinking="Secret plan.")
    with FakeProvider(thinks, too_long, SUMMARY, "Two.", too_long, SUMMARY, too_long) as server:
        model = server.model(api, context_size=2000)
        async with world.serve(helper(model)) as client:
            await ask(client, world, "old " * 500)
            assert (await ask(client, world, "new")).text == "Two."
            with pytest.raises(ReplyFailed, match="too long"):
                await ask(client, world)

    after = server.requests[3]
    assert "gist" in after.texts()[0]
    assert "old old" not in json.dumps(after.body)
    assert api != "anthropic" or "Secret plan." not in json.dumps(after.body)


async def test_a_summary_request_that_is_too_long_is_tried_again_without_its_oldest_part(
    world,
):
    too_long = HttpError(400, "Too long.", "context_length_exceeded")
    with FakeProvider("One.", too_long, SUMMARY, "Two.") as server:
        async with world.serve(helper(server.model("openai", context_size=2000))) as client:
            await ask(client, world, "old " * 1200)
            assert (await ask(client, world, "new " * 1200)).text == "Two."

    assert [text[:3] for text in server.requests[2].texts() if len(text) > 1000] == ["new"]


async def test_a_prompt_that_leaves_no_room_is_an_error(world):
    with FakeProvider(SUMMARY) as server:
        agent = helper(server.model("openai", context_size=1000), system_prompt="rule " * 800)
        async with world.serve(agent) as client:
            with pytest.raises(ReplyFailed, match="raise the model's context_size"):
                await ask(client, world)


async def test_an_input_of_null_is_no_arguments(world):
    pay = recorder(permission="allow")
    with FakeProvider(Answer(calls=[Call("pay", "null")]), "Done.") as server:
        async with world.serve(helper(server.model("openai"), tools=[pay])) as client:
            await ask(client, world)
    assert len(pay.runs) == 1


async def test_a_turn_with_only_an_image_or_a_providers_tool_is_not_paid_for_again(world):
    drawn = {"type": "image_generation_call", "id": "ig_1", "result": "QUJD"}
    with FakeProvider(wire.response(drawn), wire.response(wire.WEB)) as server:
        async with world.serve(helper(server.model("openai-responses"))) as client:
            assert [(await ask(client, world)).stop_reason for _ in range(2)] == [None, "empty"]
            rows = await client.usage(by="model")
    assert [(row.model, row.calls, row.cost) for row in rows] == [
        ("fake", 2, None),
        ("image_generation", 1, None),
        ("web_search", 1, None),
    ]


@pytest.mark.parametrize(
    ("api", "expected"),
    [
        ("openai", [("fake", 2, 10)]),
        ("anthropic", [("fake", 2, 20), ("unreported_output", 1, None)]),
    ],
)
async def test_what_a_broken_stream_never_reported_is_counted_as_unpriced(world, api, expected):
    with FakeProvider(Answer("one two three", drop_after=2), "Done.") as server:
        model = server.model(api, prices=Prices(input=1e6, output=0))
        async with world.serve(helper(model)) as client:
            await ask(client, world)
            rows = await client.usage(by="model")
    assert [(row.model, row.calls, row.cost) for row in rows] == expected


async def test_the_call_of_a_model_that_then_declined_is_neither_run_nor_shown(world):
    pay = recorder(permission="allow")
    calls = [{"type": "tool_use", "id": id, "name": "pay", "input": {"x": id}} for id in "ab"]
    switch = {"type": "fallback", "from": {"model": "fake"}, "trigger": {}}
    with FakeProvider(wire.message(calls[0], switch, calls[1]), "Done.") as server:
        async with world.serve(helper(server.model("anthropic"), tools=[pay])) as client:
            draft = Draft()
            for event in await events_of(await client.start("helper", "go")):
                draft.add(event)
    assert pay.runs == ["b"]
    assert [block.id for block in draft.message.content if block.type == "tool_call"] == ["b"]
