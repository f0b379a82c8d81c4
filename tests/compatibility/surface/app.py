"""The agents whose replies show what Perdure takes and gives at run time."""

import asyncio
import os
import signal

from pydantic import BaseModel

from perdure import Agent, ModelError, tool
from perdure.testing import ScriptedModel, call


class Total(BaseModel):
    cents: int


@tool(concurrency_safe=True, confirm_timeout=3600)
def pay() -> str:
    return "paid"


@tool(concurrency_safe=True, external=True)
def sign() -> str:
    """Someone else does this."""


@tool(permission="allow")
async def press_ctrl_c() -> None:
    os.kill(os.getpid(), signal.SIGINT)
    await asyncio.sleep(60)


def _agent(name, turn, **options):
    return Agent(name, model=ScriptedModel(turn), **options)


AGENTS = [
    _agent("answers", call("final_answer", cents=5), output_type=Total),
    _agent("asks", [call("pay"), call("pay")], tools=[pay]),
    _agent("delegates", [call("sign"), call("sign")], tools=[sign]),
    _agent("fails", ModelError("The model is down.")),
    _agent("runs_out", call("pay"), tools=[pay], mode="bypass", max_iters=1),
    _agent("is_stopped", call("press_ctrl_c"), tools=[press_ctrl_c]),
]
