"""Agents whose own code ends the process, each at another place, and one that does no harm."""

import asyncio
import os
import signal

from perdure import Agent, Middleware, tool
from perdure.testing import ScriptedModel, call
from tests.chaos.ledger import Ledger


async def die():
    """Once the bystander's tool is running here too, unless it has had its turn or cannot run."""
    ledger = Ledger()
    if ledger.find("bystander") and not ledger.find("finished"):
        for _ in range(50):
            if ledger.find("bystander", pid=os.getpid()):
                break
            await asyncio.sleep(0.02)
    ledger.note("death")
    signal.raise_signal(signal.SIGKILL)


@tool(read_only=True)
async def crash():
    await die()


@tool(read_only=True)
async def dawdle():
    """It outlasts every worker that it shares with a deadly step."""
    (ledger := Ledger()).note("bystander")
    while len(ledger.find("death")) < 4:
        await asyncio.sleep(0.02)
    await asyncio.sleep(1.5)
    ledger.note("finished")
    return "unharmed"


class AtTheStart(Middleware):
    async def on_reply_start(self, ctx):
        await die()


class InThePrompt(Middleware):
    async def on_system_prompt(self, ctx, prompt):
        await die()


class InTheAdapter(ScriptedModel):
    async def generate(self, request):
        yield await die()


in_tool = Agent("tool", model=ScriptedModel(call("crash"), "Done."), tools=[crash])
# With local execution, the workflow task that each death takes with it times out sooner.
in_hook = Agent("hook", model=ScriptedModel("Done."), middleware=[AtTheStart()], execution="local")
in_prompt = Agent("prompt", model=ScriptedModel("Done."), middleware=[InThePrompt()])
in_adapter = Agent("adapter", model=InTheAdapter())
bystander = Agent("bystander", model=ScriptedModel(call("dawdle"), "Done."), tools=[dawdle])
