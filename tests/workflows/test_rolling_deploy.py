"""An old and a new worker on one queue, where the new one adds an agent or a tool."""

import asyncio

import pytest

from perdure import Middleware, PerdureError, UnknownAgent
from perdure.contracts.public import Signal
from perdure.testing import call
from perdure.tools.base import Toolset
from tests.support.common import (
    agent,
    both_executions,
    both_stores,
    first,
    parked_status,
    recorder,
    results_of,
)


@both_stores
@both_executions
async def test_no_start_of_an_added_agent_is_lost(world, execution):
    ended = []

    class Ending(Middleware):
        async def on_reply_end(self, ctx, result):
            ended.append(ctx.reply_id)

    pay, sign = recorder(permission="allow"), recorder("sign", external=True)
    turns = (call("pay"), call("sign"), "Done.")
    added = agent(
        *turns, name="added", tools=[pay, sign], middleware=[Ending()], execution=execution
    )

    async def converse(client):
        reply = await client.start("added", "go")
        await reply.wait()
        [waiting] = await client.pending(reply.session)
        await reply.submit(waiting.id, "signed")
        return (await reply.result()).text

    # The old worker shares the client's process, so an eager start gives it every first task.
    async with world.serve(agent("Hi.")) as client, world.serve(agent("Hi."), added):
        assert await asyncio.gather(*(converse(client) for _ in range(4))) == ["Done."] * 4
    assert len(pay.runs) == len(set(ended)) == 4


async def cache_on_the_only_worker(client, session):
    await client.temporal.get_workflow_handle(session).signal(Signal.WAKE.value)
    await parked_status(client, session)


@both_executions
async def test_a_call_to_an_added_tool_is_left_to_the_worker_that_has_it(world, execution):
    pay = recorder()
    new = agent(call("pay"), "Done.", tools=[pay], execution=execution)
    old = agent(call("pay"), "Done.", execution=execution)
    async with world.serve(new) as client:
        sessions = [(await client.start("helper", "go")).session for _ in range(4)]
        for session in sessions:
            await (await client.reply(session)).wait()

    async with world.serve(old) as client:
        for session in sessions:
            await cache_on_the_only_worker(client, session)
        async with world.serve(new):
            for session in sessions:
                reply = await client.reply(session)
                await reply.confirm("call_1")
                await reply.result()
                assert (await results_of(client, session))["call_1"].state == "success"
    assert len(pay.runs) == 4


async def test_an_agent_that_only_a_former_worker_had_is_unknown(world):
    async with world.serve(agent("Hi.", name="former")):
        pass
    async with world.serve(agent("Hi.")) as client, world.serve(agent("Hi.")):
        with pytest.raises(UnknownAgent, match="former"):
            await (await client.start("former", "go")).result()


async def test_a_toolset_that_is_down_for_all_is_not_handed_to_and_fro(world):
    class Remote(Toolset):
        is_down = False

        async def tools(self):
            if self.is_down:
                raise PerdureError("Its server is down.")
            return [pay]

    pay, remote = recorder(), Remote()
    helper = agent(call("pay"), "Done.", tools=[remote], max_retries=0)
    async with world.serve(helper) as client, world.serve(helper) as other:
        replies = [await one.start("helper", "go") for one in (client, other)]
        for reply in replies:
            await reply.wait()
        remote.is_down = True

        await replies[0].confirm("call_1")

        await first(replies[0], "TOOL_RESULT_END")
        assert "server is down" in (await results_of(client, replies[0].session))["call_1"].text
