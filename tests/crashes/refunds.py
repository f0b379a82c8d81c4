"""An agent as a user would write it. `REFUNDS_MODEL` swaps its script for a real model."""

import os

from perdure import Agent, tool
from perdure.testing import ScriptedModel, call
from tests.chaos.ledger import Ledger


@tool
def refund(order: str) -> str:
    """Refund an order."""
    Ledger().note("refund", order=order)
    return f"Order {order} has been refunded."


support = Agent(
    "support",
    model=os.environ.get("REFUNDS_MODEL") or ScriptedModel(call("refund", order="42"), "Refunded."),
    tools=[refund],
    max_iters=3,
)
