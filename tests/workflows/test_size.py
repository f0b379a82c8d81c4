"""Large, odd and many: below the limits all works, and past them the refusal names the limit."""

import asyncio
import json
import os
import re

import pytest

from perdure import InputRefused, LimitExceeded, Limits, ReplyFailed, tool
from perdure.testing import ScriptedModel, call
from tests.support.common import agent, both_stores, events_of, recorder, results_of, until

MB = 1024 * 1024
ODD = "nul\0 lone\ud800 日本語 🙂 \u202e"


def roomy(*turns, **options):
    return agent(model=ScriptedModel(*turns, context_size=10**9), **options)


async def history_of(client, session):
    return await client.temporal.get_workflow_handle(session).fetch_history()


def size_of(history):
    return sum(event.ByteSize() for event in history.events)


@both_stores
@pytest.mark.parametrize("text", [ODD, "x" * 3 * MB], ids=["odd", "3 MB"])
async def test_any_text_works_as_input_argument_edit_result_and_answer(world, text):
    pay, outside = recorder(), recorder("outside", external=True)
    turns = ([call("pay", x=text), call("outside")], text)
    session = f"{world.session} /'\"% 日本"
    async with world.serve(roomy(*turns, tools=[pay, outside], tool_result_limit=10**7)) as client:
        reply = await client.start("helper", text, session=session, metadata={"key": text})
        [asking] = (await reply.wait()).pending
        await reply.confirm(asking.id, input={"x": text + "!"}, by=ODD)
        await reply.submit((await reply.wait()).pending[0].id, text)
        result, events = await reply.result(), await events_of(reply)
        [asked, _], results = await client.history(session), await results_of(client, session)
        history = await history_of(client, session)

    assert json.loads(asking.input) == {"x": text}
    assert (asked.text, result.text, pay.runs) == (text, text, [text + "!"])
    assert [r.text for r in results.values()] == [f"did {text}!", text]
    assert "".join(e.delta for e in events if e.type == "TEXT_BLOCK_DELTA") == text
    assert size_of(history) < 200_000  # most of it the head of the answer, which is there twice


@pytest.mark.parametrize("sizes", [[3 * MB], [1_300_000, 1_300_000]])
async def test_a_large_result_is_truncated_offloaded_and_can_be_read_back(world, sizes):
    runs = []

    @tool(read_only=True)
    def dump(size: int):
        runs.append(size)
        return "a" * 200_000 + "b" * (size - 200_000)

    def read_back(request):
        assert "read_offloaded" in [schema.name for schema in request.tools]
        notice = request.messages[-1].content[-1].text[200_000:]
        return call("read_offloaded", reference=re.search(r"offload-\w+", notice)[0], page=2)

    helper = roomy([call("dump", size=size) for size in sizes], read_back, "Done.", tools=[dump])
    async with world.serve(helper) as client:
        await (await client.start("helper", "go", session=world.session)).result()
        *dumps, page = (await results_of(client, world.session)).values()

    assert runs == sizes
    assert [schema.name for schema in helper.model.requests[0].tools] == ["dump"]
    assert all("TRUNCATED" in dump.text and len(dump.text) < 201_000 for dump in dumps)
    assert page.text.startswith("b" * 16_000 + "\n[Page 2 of ")


async def test_a_compressed_conversation_can_be_read_back(world):
    def read_back(request):
        reference = re.search(r"offload-\w+", request.messages[0].text)[0]
        return call("read_offloaded", reference=reference)

    helper = agent(model=ScriptedModel(read_back, "Done.", context_size=10_000))
    async with world.serve(helper) as client:
        text = "The code is 1234. " + "filler " * 5000
        await (await client.start("helper", text, session=world.session)).result()
        [page] = (await results_of(client, world.session)).values()
        assert (await client.history(world.session))[0].text == text
    assert "The code is 1234." in page.text


async def test_history_grows_by_under_3_kb_a_call_on_a_context_of_200_000_tokens(world):
    steps, big = 100, "日本語🙂" * 2000
    turns = [[big, call("pay", x=big)]] * steps
    helper = roomy(*turns, "Done.", tools=[recorder(permission="allow")], max_iters=200)
    async with world.serve(helper) as client:
        await (await client.start("helper", "word" * 200_000, session=world.session)).result()
        history = await history_of(client, world.session)

    assert len(history.events) > 6 * 2 * steps
    assert size_of(history) / (2 * steps) < 3000


async def test_no_signal_is_lost_while_a_reply_continues_as_new(world):
    def turn(request):
        return "Done." if request.messages[-1].text == "stop" else call("look")

    look = recorder("look", read_only=True)
    helper = roomy(turn, tools=[look], max_iters=10_000, execution="local")
    async with world.serve(helper) as client:
        reply = await client.start("helper", "go", session=world.session)
        handle, sent = client.temporal.get_workflow_handle(world.session), []
        while len(look.runs) < 200:
            sent.append(f"note {len(sent)}")
            await handle.signal("message", {"input": sent[-1]})
            # On a slow machine, signals at a fixed rate would leave the reply no time for steps.
            steps = len(look.runs)
            await asyncio.sleep(0.1)
            await until(lambda steps=steps: len(look.runs) > steps)
        await handle.signal("message", {"input": "stop"})
        assert (await reply.result()).text == "Done."
        messages, history = await client.history(world.session), await handle.fetch_history()

    assert [m.text for m in messages if m.role == "user"] == ["go", *sent, "stop"]
    assert history.events[0].workflow_execution_started_event_attributes.continued_execution_run_id


@pytest.mark.timeout(600)
async def test_a_reply_of_many_steps_finishes(world):
    """The default continues as new three times. `PERDURE_STEPS=5000` takes some minutes."""
    steps = int(os.environ.get("PERDURE_STEPS", 250))

    class Forgetful(ScriptedModel):
        async def generate(self, request):
            async for chunk in super().generate(request):
                yield chunk
            self.requests.clear()

    look = recorder("look", read_only=True)
    model = Forgetful(lambda request: call("look") if request.turn < steps else "Done.")
    async with world.serve(
        agent(model=model, tools=[look], max_iters=steps + 1, execution="local")
    ) as client:
        reply = await client.start("helper", "go", session=world.session)
        assert (await reply.result()).text == "Done."
        last_run = await client.temporal.get_workflow_handle(world.session).describe()
    assert len(look.runs) == steps
    assert last_run.run_id != last_run.raw_info.first_run_id


async def test_500_calls_in_a_turn_work_and_501_are_refused(world):
    look = recorder("look", read_only=True)
    async with world.serve(
        roomy([call("look")] * 500, [call("look")] * 501, tools=[look])
    ) as client:
        with pytest.raises(ReplyFailed, match="calls_per_turn=500"):
            await (await client.start("helper", "go", session=world.session)).result()
        assert len(await results_of(client, world.session)) == len(look.runs) == 500


async def test_inputs_past_the_limits_are_refused_by_name(world):
    deep = json.loads("[" * 101 + "]" * 101)
    turn = [call("pay"), call("outside")]
    tools = [recorder(concurrency_safe=True), recorder("outside", external=True, read_only=True)]
    async with world.serve(agent(turn, tools=tools)) as client:
        reply = await client.start("helper", "go", session=world.session + "x" * 980)
        await reply.wait()
        for limit, attempt in [
            ("message_bytes", client.start("helper", "x" * (32 * MB + 1))),
            ("json_depth", client.start("helper", "hi", metadata={"a": deep})),
            ("session_id_bytes", client.start("helper", "hi", session="é" * 501)),
            ("message_bytes", reply.submit("call_2", "x" * (32 * MB + 1))),
            ("call_input_bytes", reply.confirm("call_1", input={"x": "x" * (4 * MB + 1)})),
        ]:
            with pytest.raises(LimitExceeded, match=limit):
                await attempt
        with pytest.raises(InputRefused, match="not valid Unicode"):
            await client.start("helper", "hi", session="lone\ud800")
        assert len((await reply.wait()).pending) == 2


async def test_a_call_past_the_input_limit_gets_an_error_and_does_not_run(world, monkeypatch):
    monkeypatch.setenv("PERDURE_MAX_CALL_INPUT_BYTES", "2000")
    pay = recorder(permission="allow")
    async with world.serve(agent(call("pay", x="x" * 2000), "Done.", tools=[pay])) as client:
        await (await client.start("helper", "go", session=world.session)).result()
        [result] = (await results_of(client, world.session)).values()
    assert (pay.runs, "call_input_bytes=2000" in result.text) == ([], True)


async def test_endless_output_is_cut_off_at_the_limit(world):
    closed = []

    @tool(permission="allow")
    def flood():
        try:
            while True:
                yield "x" * 100_000
        finally:
            closed.append(True)

    helper = agent(call("flood"), "Done.", tools=[flood])
    async with world.serve(helper, limits=Limits(tool_output_bytes=4 * MB)) as client:
        events = await events_of(await client.start("helper", "go", session=world.session))
        [result] = (await results_of(client, world.session)).values()

    streamed = "".join(e.delta for e in events if e.type == "TOOL_RESULT_TEXT_DELTA")
    assert (streamed.index("\n"), closed) == (4 * MB, [True])
    assert "tool_output_bytes" in result.text


async def test_each_block_is_counted_once_however_long_the_reply(world):
    counted = []

    class Counting(ScriptedModel):
        def count_tokens(self, text):
            counted.append(text)
            return super().count_tokens(text)

    model = Counting(*[call("look")] * 20, "Done.")
    helper = agent(model=model, tools=[recorder("look", read_only=True)], max_iters=30)
    async with world.serve(helper) as client:
        await (await client.start("helper", "the question", session=world.session)).result()
    assert counted.count("the question") == 1
