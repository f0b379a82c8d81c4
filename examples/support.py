"""A support agent. Small refunds go through, and larger ones wait up to a day for a person.

Try it with: perdure chat examples/support.py
Set MODEL, as in anthropic:NAME, to choose the model.
"""

import os
from datetime import timedelta
from typing import Any

from perdure import Agent, PermissionContext, PermissionDecision, Tool, ToolContext, tool
from perdure.models import EXAMPLE_MODEL

PRICES = {"41": 450, "42": 3999}


@tool(read_only=True)
def find_order(order: str) -> dict[str, int]:
    """Look up what an order cost."""
    if order not in PRICES:
        raise LookupError(f"There is no order {order}.")
    return {"cents": PRICES[order]}


class Refund(Tool):
    async def check_permissions(
        self, input: dict[str, Any], context: PermissionContext
    ) -> PermissionDecision:
        if input["order"] not in PRICES:
            return PermissionDecision("deny", "There is no such order.")
        if PRICES[input["order"]] <= 1000:
            return PermissionDecision("allow")
        # A safety ask outranks allow rules, so "always allow" on one refund frees no other.
        return PermissionDecision("ask", "The refund is over $10.", bypass_immune=True)

    async def run(self, ctx: ToolContext, input: dict[str, Any]) -> str:
        # Call your payment provider here. With the key, you can look the payment up later.
        return f"Refunded {PRICES[input['order']]} cents, reference {ctx.idempotency_key}."


refund = Refund(
    "refund",
    "Pay an order back in full.",
    {"type": "object", "properties": {"order": {"type": "string"}}, "required": ["order"]},
    confirm_timeout=timedelta(days=1),
    on_unknown="ask",  # after a crash in mid-payment, a person decides
)

support = Agent(
    "support",
    model=os.environ.get("MODEL") or EXAMPLE_MODEL,
    system_prompt="You handle refunds for a shop. Look an order up before you refund it.",
    tools=[find_order, refund],
)
