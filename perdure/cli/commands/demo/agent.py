"""The demo's agent, and the process that serves it: `python -m ... LEDGER [MODEL]`."""

import os
import sys
from pathlib import Path

from perdure.agent import Agent
from perdure.cli.arguments.shared import execute
from perdure.cli.commands.demo.worker_process import serve
from perdure.core.messages import ResultState, ToolResultBlock
from perdure.models.base import ModelRequest
from perdure.testing import ScriptedModel, call
from perdure.tools.functions.function_tool import tool


def support(ledger: Path, model: str | None) -> Agent:
    @tool(read_only=True)
    def find_order(order: str) -> dict[str, str]:
        """Look an order up by its number."""
        return {"order": order, "item": "teapot", "paid": "$24.00"}

    @tool
    def refund(order: str) -> str:
        """Pay an order back."""
        with ledger.open("a", encoding="utf-8") as lines:
            lines.write(f"$24.00 for order {order!a}, paid by process {os.getpid()}\n")
        return "Paid $24.00 back."

    script = ScriptedModel(
        ["Sorry to hear that. Let me look the order up.", call("find_order", order="42")],
        call("refund", order="42"),
        _last_word,
        delay=0.03,
    )
    return Agent(
        "support",
        model=model or script,
        system_prompt="You work for a shop. When a customer asks for a refund, call the refund "
        "tool once, without asking back. Then say in one sentence how it went.",
        tools=[find_order, refund],
        max_iters=6,
        max_retries=2,
    )


def _last_word(request: ModelRequest) -> str:
    last = request.messages[-1].content[-1]
    if isinstance(last, ToolResultBlock) and last.state == ResultState.SUCCESS:
        return "I have refunded **$24.00** for the teapot in order 42."
    return "The refund was not approved, so nothing was paid."


if __name__ == "__main__":
    execute(serve(support(Path(sys.argv[1]), sys.argv[2] if sys.argv[2:] else None)))
