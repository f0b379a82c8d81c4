"""A model or a user may send anything. Past a limit it is named, and the reply goes on."""

import json
import threading
from itertools import count
from typing import Annotated

import pytest
from pydantic import Field

from perdure import DataBlock, LimitExceeded, Limits, Middleware, Msg, Tool, local, tool
from perdure.core.inputs import ExternalResult, read_answers
from perdure.models import CallChunk, Model, TextChunk, ThinkingChunk
from perdure.store.sessions import blobs
from perdure.testing import ScriptedModel, call
from perdure.toolsets.mcp import MCPServer
from tests.models.servers import FakeProvider, Raw
from tests.support.capped import run_capped
from tests.support.common import agent, events_of, recorder, results_of
from tests.toolsets.mcp_server import Rig

SLOW = r"^(?=.)(a|aa|[b-z ])*$"
NEARLY = "a" * 58 + "!"
Words = Annotated[str, Field(pattern=SLOW)]
SCHEMA = {"type": "object", "properties": {"x": {"type": "string", "pattern": SLOW}}}


@pytest.fixture
def in_capped_process(world, monkeypatch):
    for name, value in world.env.items():
        monkeypatch.setenv(name, value)
    return run_capped


async def send_a_slow_input_by_every_route(folder):
    @tool
    def function(x: Words):
        raise AssertionError("it ran")

    rig = Rig(folder)
    rig.set("extra", json.dumps([{"name": "remote", "inputSchema": SCHEMA}]))
    server = MCPServer.stdio(*rig.command)
    [remote] = [one for one in await server.tools() if one.name.endswith("remote")]
    tools = [function, Tool("outside", "", SCHEMA, external=True), server]
    calls = [call(name, x=NEARLY) for name in ("function", "outside", remote.name)]
    typed = agent(
        NEARLY,
        lambda request: call(request.tools[0].name, value=NEARLY),
        "fine words",
        name="typed",
        output_type=Words,
    )
    helper = agent(calls, call("function", x="fine words"), "Done.", tools=tools)
    async with local(helper, typed, limits=Limits(validation_seconds=1)) as client:
        reply, typed_reply = await client.start("helper", "go"), await client.start("typed", "go")
        [asking] = (await reply.wait()).pending
        await reply.confirm(asking.id, input={"x": NEARLY})
        assert (await reply.result()).text == "Done."
        assert (await typed_reply.result()).output == "fine words"
        results = list((await results_of(client, reply.session)).values())
        results.append(next(iter((await results_of(client, typed_reply.session)).values())))
    assert [(r.state, "validation_seconds=1" in r.text) for r in results] == [("error", True)] * 5
    assert "validation_seconds=1" in typed.model.requests[1].messages[-1].text


def test_an_input_that_takes_too_long_to_check_is_an_error(in_capped_process, tmp_path):
    in_capped_process(send_a_slow_input_by_every_route, tmp_path)


class Endless(Model):
    """Its first turn never ends."""

    context_size = 10**9

    def __init__(self, chunk):
        self.chunk, self.is_closed = chunk, False

    async def generate(self, request):
        if request.turn:
            yield TextChunk("Done.")
            return
        try:
            for number in count():
                yield self.chunk(number)
        finally:
            self.is_closed = True


class Collecting(Middleware):
    async def on_model_call(self, ctx, request, next):
        for chunk in [chunk async for chunk in next(request)]:
            yield chunk


class Writing(Middleware):
    async def on_model_call(self, ctx, request, next):
        while True:
            yield TextChunk("x" * 100_000)


async def meet_models_that_never_stop():
    page, pay = "x" * 100_000, recorder()
    cases = [
        ("turn_bytes", lambda n: TextChunk(page), []),
        ("turn_bytes", lambda n: TextChunk("é" * 300_000), [Collecting()]),
        ("turn_bytes", lambda n: TextChunk(" " * 400), []),
        ("turn_bytes", lambda n: ThinkingChunk(page), []),
        ("turn_bytes", lambda n: CallChunk("pay", page, key=0), []),
        ("turn_bytes", None, [Writing()]),
        ("turn_chunks", lambda n: TextChunk(""), []),
        ("message_parts", lambda n: TextChunk("x", key=n), []),
    ]
    agents = [
        agent(name=f"a{number}", model=Endless(chunk), middleware=middleware, tools=[pay])
        for number, (_, chunk, middleware) in enumerate(cases)
    ]
    limits = Limits(turn_bytes=2_000_000, turn_chunks=10_000, message_parts=100)
    async with local(*agents, limits=limits) as client:
        for (limit, chunk, _), one in zip(cases, agents, strict=True):
            reply = await client.start(one, "go")
            result, events = await reply.result(), await events_of(reply)
            [cut] = [event for event in events if event.type == "CUSTOM"]
            ending = next(event for event in events if event.type == "MODEL_CALL_END")
            assert (cut.name, ending.stop_reason) == ("turn_cut_off", "length")
            assert f"{limit}={getattr(limits, limit)}" in cut.value["reason"]
            assert len(result.text.encode()) <= limits.turn_bytes
            assert result.stop_reason == "length" or result.text == "Done."
            assert one.model.is_closed == bool(chunk)
    assert not pay.runs


def test_a_model_that_never_stops_is_cut_off(in_capped_process):
    in_capped_process(meet_models_that_never_stop)


@pytest.mark.parametrize(
    "delta",
    [
        {"content": "x" * 100},
        {"tool_calls": [{"index": 0, "function": {"arguments": "x" * 100}}]},
        {"reasoning_details": [{"type": "reasoning.text", "text": "x" * 100}]},
    ],
    ids=["text", "a call with no name", "details"],
)
async def test_a_stream_is_cut_off_even_if_its_adapter_holds_it_back(world, delta):
    with FakeProvider(Raw([{"choices": [{"delta": delta}]}] * 200)) as server:
        helper = agent(model=server.model(), max_retries=0)
        async with world.serve(helper, limits=Limits(turn_bytes=10_000)) as client:
            assert (await (await client.start("helper", "go")).result()).stop_reason == "length"


async def test_parts_are_limited_in_messages_and_results(world):
    picture = DataBlock.from_bytes(b"x", "image/png")

    @tool(read_only=True)
    def album():
        return [picture] * 200_000

    async with world.connect() as client:
        for input in (["x"] * 200_000, [Msg(content=["x"] * 1000)] * 200):
            with pytest.raises(LimitExceeded, match=r"200000, is past .* message_parts=20000"):
                await client.start("helper", input)
    for block in (picture, picture.dump()):
        with pytest.raises(LimitExceeded, match="message_parts=20000"):
            read_answers(ExternalResult, {"call_id": "c", "output": [block] * 20_001}, Limits())
    helper = agent(call("album"), "Done.", tools=[album])
    async with world.serve(helper, limits=Limits(message_parts=3)) as client:
        await (await client.start("helper", ["a", "b", "c"], session=world.session)).result()
        [result] = (await results_of(client, world.session)).values()
    assert [block.type for block in result.output] == ["data"] * 3 + ["text"]
    assert "message_parts=3" in result.text


async def test_only_large_work_leaves_the_loop(world):
    loop, is_on_loop = threading.get_ident(), {}

    class Counting(ScriptedModel):
        def count_tokens(self, text):
            is_on_loop[len(text)] = threading.get_ident() == loop
            return 1

    def put(tx, size):
        blobs.put(tx, world.session, str(size), "x" * size)
        return threading.get_ident() == loop

    async with world.serve(agent(model=Counting("One.", "Two."))) as client:
        for size in (777, 3_000_000):
            await (await client.start("helper", "x" * size, session=world.session)).result()
    async with world.connect() as client:
        assert [await client._store.write(put, size) for size in (777, 3_000_000)] == [True, False]
    assert (is_on_loop[777], is_on_loop[3_000_000]) == (True, False)
