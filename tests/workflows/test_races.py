"""Random replies, whose activities dawdle while an operator answers, steers and resets them.

PERDURE_RACES=N runs N seeds in place of a few.
"""

import asyncio
import os
import random
from collections import Counter
from contextlib import suppress

import pytest
from temporalio.service import RPCError
from temporalio.worker import ActivityInboundInterceptor, Interceptor

from perdure import InputRefused, ToolContext, tool
from perdure.testing import call
from tests.support.common import agent, both_stores, reset


class Dawdling(Interceptor):
    """Delays some activities' starts and some of their results."""

    def __init__(self, dice):
        self.dice = dice

    async def pause(self):
        if self.dice.random() < 0.4:
            await asyncio.sleep(self.dice.uniform(0, 0.15))

    def intercept_activity(self, next):
        pause = self.pause

        class Inbound(ActivityInboundInterceptor):
            async def execute_activity(self, input):
                await pause()
                result = await super().execute_activity(input)
                await pause()
                return result

        return Inbound(next)


def random_agent(dice, entered, name="boss"):
    async def act(ctx: ToolContext, task: str) -> str:
        entered[ctx.call_id] += 1
        await asyncio.sleep(dice.uniform(0, 0.1))
        return "done"

    tools = [
        tool(name="alone")(act),
        tool(name="together", concurrency_safe=True)(act),
        tool(name="allowed", concurrency_safe=True, permission="allow")(act),
        tool(name="outside", concurrency_safe=True, permission="allow", external=True)(act),
    ]
    if name == "boss":
        tools.append(random_agent(dice, entered, "clerk").as_tool(concurrency_safe=True))
    turns = [
        [call(dice.choice(tools).name, task="Do it.") for _ in range(dice.randint(1, 3))]
        for _ in range(3 if name == "boss" else 1)
    ]
    execution = dice.choice(["activities", "local"])
    return agent(*turns, lambda request: "Done.", name=name, tools=tools, execution=execution)


async def answer_at_random(client, reply, dice, said):
    while (status := await reply.status()) != "ended":
        if status.pending and dice.random() < 0.2:
            said.append(f"message {len(said)}")
            await client.start("boss", said[-1], session=reply.session, on_busy="steer")
        elif status.pending:
            waiting = dice.choice(status.pending)
            with suppress(InputRefused):  # a queued answer may have come first
                if waiting.state == "asking":
                    await reply.confirm(waiting.id)
                else:
                    await reply.submit(waiting.id, "done")
        await asyncio.sleep(dice.uniform(0, 0.1))


async def reset_at_random(client, reply, dice):
    for _ in range(3):
        await asyncio.sleep(dice.uniform(0, 1))
        # A sub-agent's session has the id of its reply.
        made_by = [call.reply_id for call in await client.calls(reply.session)]
        runs = [reply.session, *(reply.session if id == reply.id else id for id in made_by)]
        with suppress(RPCError, IndexError):  # the run may have no task that can be reset yet
            await reset(client, dice.choice(runs), dice.randrange(6), reapply=dice.random() < 0.5)


@both_stores
@pytest.mark.parametrize("seed", range(int(os.environ.get("PERDURE_RACES", "3"))))
async def test_every_call_runs_once_and_the_reply_ends(world, seed):
    dice, entered, said = random.Random(seed), Counter(), ["go"]
    async with world.serve(random_agent(dice, entered), interceptors=[Dawdling(dice)]) as client:
        reply = await client.start("boss", "go", session=world.session)
        await asyncio.gather(
            answer_at_random(client, reply, dice, said), reset_at_random(client, reply, dice)
        )
        result = await client.temporal.get_workflow_handle(world.session).result()
        calls, history = await client.calls(world.session), await client.history(world.session)

    assert (result["finished_reason"], result["text"]) == ("completed", "Done.")
    assert [message.text for message in history if message.role == "user"] == said
    # A call that nobody approved gives way to a message that the model has yet to read.
    blocks = (block for message in history for block in message.content)
    gave_way = {b.id for b in blocks if b.type == "tool_result" and "just written" in b.text}
    assert not any(c.decisions for c in calls if c.id in gave_way)
    calls = [c for c in calls if c.id not in gave_way]
    assert [(c.name, c.result) for c in calls if c.result != "success"] == []
    assert entered == {c.id: 1 for c in calls if c.name in ("alone", "together", "allowed")}
