"""The agent of `perdure demo --web`, and the process that serves it: `python -m ... [MODEL]`."""

import asyncio
import json
import re
import sys
from collections.abc import AsyncIterator, Callable
from typing import Annotated, Literal

from pydantic import Field

from perdure.agent import Agent
from perdure.cli.arguments.shared import execute
from perdure.cli.commands.demo import bank
from perdure.cli.commands.demo.worker_process import serve
from perdure.core.base_record import new_id
from perdure.core.errors import ModelError
from perdure.core.messages import Msg, ResultState, ToolCallBlock, ToolResultBlock, Usage
from perdure.core.turns.chunks import CallChunk, ThinkingChunk
from perdure.models.base import ModelRequest
from perdure.models.prices import Prices
from perdure.testing import Part, ScriptedModel
from perdure.tools.base import Tool, ToolContext
from perdure.tools.functions.function_tool import tool

_ORDERS = {
    "17": ("desk lamp", 59.0),
    "23": ("wool blanket", 120.0),
    "42": ("teapot", 24.0),
    "58": ("coffee grinder", 86.5),
}

_TOUR = """I am a **scripted** model, but all else here is real. This answer is long on purpose: \
while I write it, press the red button at the top, **Kill the worker**.

The process that runs me then gets `SIGKILL`. Another starts, finds this reply where it stood, and \
writes the answer anew. Nothing is lost, and no refund is repeated unasked. Afterwards, the \
**Timeline** shows the abandoned attempt with all that it had written.

| Ask me | To see |
|---|---|
| Refund order 17 | A call that waits for your approval |
| Where is order 23? | A sub-agent, and a tool's live output |
| Refund order 58 | A bank that pays and then times out, and my retry being held |
| Show the bank statement | What was really paid |
| Is the lamp in stock? | A call whose result a person gives |
| Please fail | An error, and how to resume |

You can also reload this page in mid-sentence, or send a message while I work."""


@tool(read_only=True)
def find_order(order: str) -> dict[str, object]:
    """Look an order up by its number."""
    item, paid = _ORDERS.get(order, ("gift card", 10.0))
    return {"order": order, "item": item, "paid": paid}


@tool
def refund(
    ctx: ToolContext,
    order: str,
    dollars: Annotated[float, Field(gt=0, le=500)],
    to: Literal["card", "store credit"] = "card",
) -> str:
    """Pay an order back.

    Args:
        dollars: Up to 500.
    """
    bank.pay(order, dollars, reference=ctx.session)
    return f"Paid ${dollars:.2f} back to the customer's {to}."


@tool(read_only=True)
def bank_statement() -> str:
    """List the refunds that the bank has paid."""
    return "\n".join(f"- {payment}" for payment in bank.statement()) or "Nothing has been paid."


@tool(read_only=True)
async def track_parcel(order: str) -> AsyncIterator[str]:
    """Follow an order's parcel."""
    for line in ("Mon: left the warehouse", "Tue: sorted at the depot", "Wed: out for delivery"):
        yield f"{line}\n"
        await asyncio.sleep(0.4)


check_stock = Tool(
    "check_stock",
    "Have someone in the warehouse look at the shelf.",
    {"type": "object", "properties": {"item": {"type": "string"}}, "required": ["item"]},
    external=True,
    permission="allow",
)


def shop(model: str | None) -> Agent:
    courier = Agent(
        "courier", model=model or _scripted(_courier_turn), tools=[track_parcel], max_iters=4
    )
    return Agent(
        "support",
        model=model or _scripted(_support_turn),
        system_prompt="You work for a shop. Look an order up before you refund it, and ask the "
        "courier about parcels. Be brief.",
        tools=[
            find_order,
            refund,
            bank_statement,
            check_stock,
            courier.as_tool(description="Find out where a parcel is."),
        ],
        max_iters=8,
    )


def _support_turn(request: ModelRequest) -> list[Part]:
    asked = next(m.text for m in reversed(request.messages) if m.role == "user").lower()
    order = _order_in(asked)
    match request.messages[-1].content[-1]:
        case ToolResultBlock(name="find_order", text=found):
            item, paid = (json.loads(found)[key] for key in ("item", "paid"))
            said = f"I am sorry about the {item}. I will ask for your ${paid:.2f} to be paid back."
            return [said, _call("refund", order=order, dollars=paid, to="card")]
        case ToolResultBlock(name="refund", state=ResultState.SUCCESS, text=paid):
            return [
                f"Your refund is on its way, and should show within **three days**.\n\n> {paid}"
            ]
        case ToolResultBlock(name="refund") as failure:
            return _after_no_refund(failure, request.messages[-1])
        case ToolResultBlock(name="check_stock", text=seen):
            return [f"The warehouse says:\n\n> {seen}"]
        case ToolResultBlock(text=answer):
            return [answer]
    if "statement" in asked:
        return ["I will ask the bank.", _call("bank_statement")]
    if "refund" in asked:
        thought = ThinkingChunk("A refund needs the amount that was paid, so I look that up first.")
        return [thought, "Let me look the order up.", _call("find_order", order=order)]
    if "where" in asked:
        return ["I will ask the courier.", _call("courier", task=f"Track order {order}.")]
    if "stock" in asked:
        item = next((item for item, _ in _ORDERS.values() if item.split()[-1] in asked), "teapot")
        return ["I will have someone look.", _call("check_stock", item=item)]
    if "fail" in asked and not _has_failed(request.messages[-1].id):
        return ["Let me see", ModelError("The scripted model failed, as you asked it to.")]
    return [_TOUR]


def _after_no_refund(failure: ToolResultBlock, reply: Msg) -> list[Part]:
    """Try the refund again when the bank does not answer, as many a real model would."""
    *earlier, last = (
        b for b in reply.content if isinstance(b, ToolCallBlock) and b.name == "refund"
    )
    if failure.metadata.get("outcome_unknown") and not earlier:
        return [
            "The bank did not answer, so I will try again.",
            _call("refund", **json.loads(last.input)),
        ]
    said = "I have not sent the refund a second time." if earlier else "I could not pay that back."
    return [f"{said}\n\n> {failure.text}"]


def _courier_turn(request: ModelRequest) -> list[Part]:
    if isinstance(request.messages[-1].content[-1], ToolResultBlock):
        return ["Your parcel is **out for delivery**, and arrives today."]
    return [_call("track_parcel", order=_order_in(request.messages[-1].text))]


_failures: set[str] = set()


def _has_failed(message_id: str) -> bool:
    """A message fails the first time only, so that resuming helps."""
    has_failed = message_id in _failures
    _failures.add(message_id)
    return has_failed


def _order_in(text: str) -> str:
    found = re.search(r"\d+", text)
    return found[0] if found else "42"


def _call(name: str, **input: object) -> CallChunk:
    return CallChunk(name=name, input=json.dumps(input), id=f"call_{new_id()[:12]}")


def _scripted(turn: Callable[[ModelRequest], list[Part]]) -> ScriptedModel:
    """A model that reports a token for every four characters, at made-up prices, for the charts."""

    def with_usage(request: ModelRequest) -> list[Part]:
        parts = turn(request)
        read, written = len(str([request.messages, request.tools])), len(str(parts))
        return [*parts, Usage(input_tokens=read // 4, output_tokens=written // 4)]

    return ScriptedModel(with_usage, delay=0.06, prices=Prices(input=3, output=15))


if __name__ == "__main__":
    execute(serve(shop(sys.argv[1] if sys.argv[1:] else None)))
