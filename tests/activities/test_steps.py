"""How steps are stopped, and how many run at once."""

import asyncio
import sys

import pytest
from temporalio.exceptions import ApplicationError

from perdure import Middleware, StoreError, ToolContext, Worker, tool
from perdure.runtime.running_steps import Steps
from perdure.store import changes, schema
from perdure.store.replies import interrupts
from perdure.testing import ScriptedModel, call
from tests.support.common import (
    agent,
    both_executions,
    both_stores,
    events_of,
    results_of,
    until,
)
from tests.support.temporal_server import TemporalServer


class Endless:
    """Code that never returns, and knows whether it was entered and stopped."""

    def __init__(self):
        self.entries, self.is_stopped = 0, False

    async def run(self):
        self.entries += 1
        try:
            await asyncio.Future()
        finally:
            self.is_stopped = True


async def stray():
    task = asyncio.create_task(asyncio.sleep(60))
    task.cancel()
    await task


def with_code_in(place, code, **options):
    """An agent that awaits `code()` at one place."""

    class Hooks(Middleware):
        async def on_reply_start(self, ctx):
            await at("on_reply_start")

        async def on_reply_end(self, ctx, result):
            await at("on_reply_end")

        async def on_system_prompt(self, ctx, prompt):
            await at("on_system_prompt")
            return prompt

        async def on_model_call(self, ctx, request, next):
            async for chunk in next(request):
                yield chunk
            await at("on_model_call")

    class Model(ScriptedModel):
        async def generate(self, request):
            async for chunk in super().generate(request):
                yield chunk
            await at("adapter")

    async def at(here):
        if here == place:
            await code()

    @tool(permission="allow")
    async def work(ctx: ToolContext):
        await at("tool")

    async def check_permissions(input, context, check=work.check_permissions):
        await at("permission")
        return await check(input, context)

    work.check_permissions = check_permissions
    return agent(model=Model(call("work"), "Done."), tools=[work], middleware=[Hooks()], **options)


@both_executions
@pytest.mark.parametrize("place", ["on_reply_start", "adapter", "permission", "tool"])
async def test_an_interrupt_reaches_running_code_through_the_store_alone(world, place, execution):
    endless = Endless()
    async with world.serve(with_code_in(place, endless.run, execution=execution)) as client:
        reply = await client.start("helper", "go")
        await until(lambda: endless.entries)

        await client._store.write(interrupts.request, reply.id)

        types = [event.type for event in await events_of(reply)]
        assert (await reply.result()).finished_reason == "interrupted"
    assert (endless.entries, endless.is_stopped, types.count("USER_INTERRUPT")) == (1, True, 1)
    if place == "tool":
        assert types.index("USER_INTERRUPT") < types.index("TOOL_RESULT_END")


@both_stores
@pytest.mark.parametrize(
    ("place", "ending"), [("on_reply_start", "interrupted"), ("on_reply_end", "completed")]
)
async def test_an_interrupt_does_not_wait_for_a_hook(world, place, ending):
    endless = Endless()
    async with world.serve(with_code_in(place, endless.run)) as client:
        reply = await client.start("helper", "go")
        await until(lambda: endless.entries)

        await reply.interrupt()

        assert (await reply.result()).finished_reason == ending
    assert endless.is_stopped


async def test_a_reply_that_is_interrupted_before_it_opens_enters_its_hook_and_stops_it(
    world, monkeypatch
):
    endless, slot_for = Endless(), Steps._slot_for

    async def slowly(steps, step):
        steps._store.changes.wake([changes.INTERRUPTS])  # word of the interrupt comes just now
        await asyncio.sleep(0.2)
        return await slot_for(steps, step)

    monkeypatch.setattr(Steps, "_slot_for", slowly)
    async with world.connect() as client:
        reply = await client.start("helper", "go", session=world.session)
        await client.temporal.get_workflow_handle(world.session).signal("interrupt")
        async with world.serve(with_code_in("on_reply_start", endless.run)):
            assert (await reply.result()).finished_reason == "interrupted"
    assert (endless.entries, endless.is_stopped) == (1, True)


async def test_a_roots_interrupt_reaches_its_sub_agents_tool_through_the_store(world):
    endless = Endless()
    child = with_code_in("tool", endless.run, name="child", execution="local")
    root = agent(call("child", task="go"), "Done.", tools=[child.as_tool()])
    async with world.serve(root) as client:
        reply = await client.start("helper", "go")
        await until(lambda: endless.entries)

        await client._store.write(interrupts.request, reply.id)

        await until(lambda: endless.is_stopped)
        await reply.interrupt()
        assert (await reply.result()).finished_reason == "interrupted"


@pytest.mark.parametrize(
    "place", ["on_reply_start", "on_system_prompt", "on_model_call", "adapter", "on_reply_end"]
)
async def test_a_cancelled_error_that_nobody_asked_for_fails_the_reply(world, place):
    helper = with_code_in(place, stray, max_retries=0)
    async with world.serve(helper) as client:
        events = await events_of(await client.start("helper", "go"))
    assert events[-1].finished_reason == "error"
    assert "this step was not cancelled" in events[-1].error
    assert [event.type for event in events].count("MODEL_CALL_START") <= 2


@pytest.mark.parametrize("place", ["on_reply_start", "on_system_prompt", "adapter"])
async def test_code_that_exits_fails_its_reply_and_not_the_worker(world, place):
    async def leave():
        sys.exit(3)

    async with world.serve(with_code_in(place, leave)) as client:
        *_, end = await events_of(await client.start("helper", "go"))
    assert "SystemExit(3)" in end.error


async def give_up_attempt(client, session):
    """Fail the running attempt as a timeout would, and wait for the next one to begin."""
    run = client.temporal.get_workflow_handle(session)

    async def is_tried_again():
        [pending] = (await run.describe()).raw_description.pending_activities
        return pending.attempt > 1 and pending.HasField("last_started_time")

    [first] = (await run.describe()).raw_description.pending_activities
    ids = {"workflow_id": session, "run_id": "", "activity_id": first.activity_id}
    await client.temporal.get_async_activity_handle(**ids).fail(ApplicationError("Too slow."))
    await until(is_tried_again)


async def test_a_step_outlives_its_attempt_and_is_not_begun_again_by_a_stopping_worker(world):
    endless = Endless()
    async with world.serve(with_code_in("adapter", endless.run), grace=0.2) as client:
        reply = await client.start("helper", "go")
        await until(lambda: endless.entries)

        await give_up_attempt(client, reply.session)

        assert not endless.is_stopped
    assert (endless.entries, endless.is_stopped) == (1, True)


async def test_a_worker_that_cannot_take_a_lease_says_why(world):
    async with world.connect() as client:
        await client._store.write(lambda tx: schema.workers.drop(tx.connection))
        with pytest.raises(StoreError, match="perdure_workers"):
            await Worker(client, [agent("Hi.")]).run()


@pytest.mark.parametrize("place", ["permission", "tool"])
async def test_a_cancelled_error_that_nobody_asked_for_fails_a_call(world, place):
    async with world.serve(with_code_in(place, stray)) as client:
        reply = await client.start("helper", "go")
        assert (await reply.result()).text == "Done."
        [result] = (await results_of(client, reply.session)).values()
    assert result.state == "error"
    assert "CancelledError" in result.text


@both_executions
@pytest.mark.parametrize("most", [1, 2])
async def test_max_concurrent_limits_only_model_and_tool_calls(world, execution, most):
    endless = Endless()
    helper = with_code_in("tool", endless.run, execution=execution)
    async with world.serve(helper, max_concurrent=most) as client:
        running = [await client.start("helper", "go") for _ in range(most)]
        await until(lambda: endless.entries == most)

        waiting = await client.start("helper", "go")
        assert (await anext(waiting.events())).type == "REPLY_START"
        assert not await is_stalled(waiting)
        assert (endless.entries, len(await client.history(waiting.session))) == (most, 1)

        await running[0].interrupt()
        assert (await running[0].result()).finished_reason == "interrupted"
        await until(lambda: endless.entries == most + 1)


async def is_stalled(reply):
    """What a reader concludes from two looks, once the worker's last poll is a while ago."""
    await reply._monitor.check()
    await asyncio.sleep(4 if reply._monitor._unclaimed else 0)
    await reply._monitor.check()
    return reply._monitor.is_stalled


async def test_a_throttled_namespace_makes_no_unknown_outcome(world):
    @tool(permission="allow")
    async def pay():
        await asyncio.sleep(2)
        return "paid"

    helper = agent(call("pay"), lambda request: request.messages[-1].content[-1].text, tools=[pay])
    # At this rate of heartbeats, most are throttled until their attempts time out.
    options = {"heartbeat_timeout": 0.2, "heartbeat_interval": 0.1}
    async with (
        TemporalServer("frontend.namespaceRPS=30") as server,
        world.connect(server.address) as client,
        Worker(client, [helper], grace=0, **options),
    ):
        replies = await asyncio.gather(*(client.start("helper", "go") for _ in range(10)))
        assert [(await reply.result()).text for reply in replies] == ["paid"] * 10
