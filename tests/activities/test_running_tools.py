"""Timeouts, retries and interrupts of tools and other work that is under way."""

import asyncio
import threading

import pytest

from perdure import Draft, InputRefused, Middleware, OutcomeUnknown, ToolChunk, ToolContext, tool
from perdure.testing import ScriptedModel, call
from tests.support.common import agent, both_executions, events_of, results_of, until


async def only_result(world, made, **options):
    async with world.serve(agent(call(made.name), "Done.", tools=[made], **options)) as client:
        reply = await client.start("helper", "go", session=world.session)
        draft = Draft()
        for event in await events_of(reply):
            draft.add(event)
        [result] = (await results_of(client, world.session)).values()
    assert draft.message.content[1].text == result.text
    return result


async def test_an_idempotent_tool_is_retried_with_the_same_key(world):
    keys = []

    @tool(permission="allow", idempotent=True, retries=3, timeout=3)
    async def flaky(ctx: ToolContext):
        keys.append(ctx.idempotency_key)
        yield f"try {len(keys)}"
        if len(keys) == 1:
            raise ConnectionError("reset")
        if len(keys) == 2:
            await asyncio.Event().wait()

    result = await only_result(world, flaky)
    assert (result.state, result.text, len(keys), len(set(keys))) == ("success", "try 3", 3, 1)


@pytest.mark.parametrize("options", [{"read_only": True}, {"idempotent": True}, {}], ids=str)
async def test_a_timeout_is_an_error_and_for_a_side_effect_an_unknown_outcome(world, options):
    runs = []

    @tool(permission="allow", timeout=1, **options)
    async def slow():
        runs.append(1)
        await asyncio.Event().wait()

    result = await only_result(world, slow)
    assert (result.state, runs) == ("error", [1])
    assert "timed out after 1 s" in result.text
    assert ("may or may not" in result.text) is ("read_only" not in options)


async def test_an_unknown_outcome_can_ask_and_only_a_knowing_approval_repeats_it(world):
    runs = []

    @tool(on_unknown="ask")
    async def pay():
        runs.append(1)
        raise OutcomeUnknown("the bank hung up")

    async with world.serve(agent(call("pay"), "Done.", tools=[pay])) as client:
        reply = await client.start("helper", "go", session=world.session)
        await reply.wait()
        await reply.confirm("call_1")
        [asking] = (await reply.wait()).pending
        assert (asking.state, asking.outcome_unknown, asking.rerun) == ("asking", True, 1)
        with pytest.raises(InputRefused, match="rerun=1"):
            await reply.confirm("call_1")
        await reply.confirm("call_1", rerun=1)
        await reply.wait()
        with pytest.raises(InputRefused, match="rerun=2"):
            await reply.confirm("call_1", rerun=1)
        await reply.confirm("call_1", rerun=2, input={"no": "such field"})
        await reply.result()

        assert "An earlier run" in (await results_of(client, world.session))["call_1"].text
    assert runs == [1, 1]


async def test_chunks_set_state_and_metadata(world):
    @tool(read_only=True)
    def check():
        yield ToolChunk("half ", metadata={"a": 1})
        yield ToolChunk("bad", state="error", metadata={"b": 2})

    result = await only_result(world, check)
    assert (result.text, result.state, result.metadata) == ("half bad", "error", {"a": 1, "b": 2})


@pytest.mark.parametrize(
    "error", [SystemExit(3), asyncio.CancelledError(), StopIteration(), BaseException()]
)
@pytest.mark.parametrize("is_async", [True, False])
async def test_no_exception_of_a_tool_harms_the_worker(world, error, is_async):
    def odd():
        raise error

    async def odd_async():
        raise error

    result = await only_result(world, tool(odd_async if is_async else odd, permission="allow"))
    assert (result.state, type(error).__name__ in result.text) == ("error", True)


async def test_middleware_can_change_a_call_but_not_run_it_twice(world):
    runs = []

    @tool(permission="allow")
    async def pay(x: str = ""):
        runs.append(x)

    class Twice(Middleware):
        async def on_acting(self, ctx, request, next):
            for x in "ab":
                async for chunk in next(type(request)(request.id, request.name, {"x": x})):
                    yield chunk

    result = await only_result(world, pay, middleware=[Twice()])
    assert (runs, result.state, "twice" in result.text) == (["a"], "error", True)


@both_executions
async def test_a_sync_tool_that_cannot_be_stopped_is_not_reported_as_not_run(world, execution):
    entered, release, saw = threading.Event(), threading.Event(), []

    @tool(permission="allow")
    def stubborn(ctx: ToolContext):
        entered.set()
        release.wait(60)
        saw.append(ctx.cancelled)
        return "paid after all"

    helper = agent(call("stubborn"), "Next.", tools=[stubborn], execution=execution)
    async with world.serve(helper) as client:
        reply = await client.start("helper", "go", session=world.session)
        await until(entered.is_set)
        await reply.interrupt()
        assert (await reply.result()).finished_reason == "interrupted"
        [result] = (await results_of(client, world.session)).values()
        release.set()

        async def late_result():
            return (await client.calls(world.session))[0].late_result

        assert await until(late_result) == "paid after all"
    assert (result.state, saw) == ("interrupted", [True])
    assert "may or may not have taken effect" in result.text


async def test_the_close_waits_for_a_cancelled_tools_last_output(world):
    entered = asyncio.Event()

    @tool(permission="allow")
    async def tidy():
        try:
            yield "started, "
            entered.set()
            await asyncio.Event().wait()
        except asyncio.CancelledError:
            await asyncio.sleep(0.2)
            yield "rolled back"
            raise

    async with world.serve(agent(call("tidy"), tools=[tidy])) as client:
        reply = await client.start("helper", "go", session=world.session)
        await entered.wait()
        await reply.interrupt()
        types = [event.type for event in await events_of(reply)]
        [result] = (await results_of(client, world.session)).values()

    assert result.text.startswith("started, rolled back")
    assert (types.count("USER_INTERRUPT"), types[-2:]) == (1, ["TOOL_RESULT_END", "REPLY_END"])


@pytest.mark.parametrize("how", ["interrupt", "cancel"])
async def test_an_interrupted_compression_changes_nothing(world, how):
    compressing = asyncio.Event()

    class Stuck(Middleware):
        async def on_compress_context(self, ctx, request, next):
            summary = await next(request)
            if not compressing.is_set():
                compressing.set()
                await asyncio.Event().wait()
            return summary

    helper = agent(model=ScriptedModel("Hi.", context_size=1000), middleware=[Stuck()])
    async with world.serve(helper) as client:
        reply = await client.start("helper", "long " * 700, session=world.session)
        await compressing.wait()
        await getattr(reply, how)()
        assert (await reply.result()).finished_reason == "interrupted"
        context = await client.context(world.session)
        assert (context.summary, len(context.messages)) == (None, 1)

        assert (await (await client.start("helper", session=world.session)).result()).text == "Hi."
        assert (await client.context(world.session)).summary
