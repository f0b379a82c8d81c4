"""The agents that a release and today's code both serve, so they use only the released API."""

import json
import os
from contextlib import asynccontextmanager
from inspect import signature
from pathlib import Path

from pydantic import BaseModel

import perdure
from perdure import Agent, OutcomeUnknown, ToolContext, tool
from perdure.testing import ScriptedModel, call

EFFECTS = "UPGRADE_EFFECTS"


def _record(effect):
    """Each effect is recorded with the copy of Perdure that ran it."""
    with Path(os.environ[EFFECTS]).open("a") as effects:
        effects.write(json.dumps([effect, perdure.__file__]) + "\n")


@tool(permission="allow")
def reserve(ctx: ToolContext) -> str:
    _record(f"reserve for {ctx.metadata['customer']}")
    return "reserved"


@tool
def pay(ctx: ToolContext, cents: int) -> str:
    _record(f"pay {cents} for {ctx.metadata['customer']}")
    return f"paid {cents}"


@tool(permission="allow")
def wire(ctx: ToolContext, memo: str = "") -> str:
    _record(f"wire {memo}")
    if not memo:
        raise OutcomeUnknown("the bank said hunter2")
    return "wired"


@tool(external=True)
def sign() -> str:
    """Someone else does this."""


class Receipt(BaseModel):
    cents: int


def _repeat(request):
    """Answer with the last thing that the model was shown: a tool's result, or a message."""
    return f"Saw: {request.messages[-1].content[-1].text}"


def _recall(request):
    """Answer with whether the model was shown a summary."""
    return f"Summary: {any('(scripted summary)' in m.text for m in request.messages)}"


def _agent(name, waits_on, then=_repeat, *, tools=(), context_size=128_000, **options):
    """It has one effect, then makes a call that waits for someone, and then answers."""
    model = ScriptedModel(call("reserve"), waits_on, then, context_size=context_size)
    return Agent(name, model=model, tools=[reserve, pay, sign, *tools], **options)


_PAY = call("pay", cents=5)
cashier = _agent("cashier", _PAY)
notary = _agent("notary", call("sign"))
manager = _agent("manager", call("cashier", task="Pay."), tools=[cashier.as_tool()])
local = _agent("local", _PAY, execution="local")
typed = _agent("typed", _PAY, call("final_answer", cents=5), output_type=Receipt)
forgetful = _agent("forgetful", _PAY, _recall, context_size=2000)
# Each is parked with an unknown outcome: the first behind it, and the second on it.
_RETRY = call("wire"), _PAY, call("wire", memo="again"), "Done."
reporting, asking = (
    Agent(name, model=ScriptedModel(*_RETRY), tools=[wiring, pay])
    for name, wiring in {
        "reporting": wire,
        "asking": tool(permission="allow", on_unknown="ask")(wire.function),
    }.items()
)


@asynccontextmanager
async def _failing_commit(ctx):
    yield
    raise OSError("The commit to hunter2 failed.")


@tool(permission="allow")
async def transfer() -> str:
    return "A receipt that is longer than the preview in a call's record. " * 5


HAS_DEPS = "deps" in signature(Agent).parameters  # the first release had none
if HAS_DEPS:
    _CLOSING = ScriptedModel(call("transfer"), call("sign"))
    closing = Agent("closing", model=_CLOSING, tools=[transfer, sign], deps=_failing_commit)
