"""An old and a new worker on one queue, where the new one adds an agent or a tool."""

import asyncio

import pytest

from perdure import Middleware, UnknownAgent
from perdure.contracts.public import Signal
from perdure.testing import call
from tests.support.common import (
    agent,
    both_executions,
    both_stores,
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
