"""A support agent that asks what it needs to know, and writes to the customer again days later.

Try it with: perdure chat examples/follow_up.py
While it sleeps, nothing needs to run. It wakes on any worker that is up by then, such as that of
`perdure dev examples/follow_up.py`. Set MODEL, as in anthropic:NAME, to choose the model.
"""

import os
from datetime import timedelta
from pathlib import Path

from perdure import Agent, ask_user_tool, sleep_tool, tool
from perdure.models import EXAMPLE_MODEL


@tool(read_only=True)
def track(order: str) -> str:
    """Say where an order's parcel is."""
    return f"The parcel of order {order} is with the carrier, and is due in three days."


@tool(permission="allow")  # it is sent at most once, whatever crashes
def send_mail(text: str) -> str:
    """Write to the customer."""
    with Path("outbox.txt").open("a", encoding="utf-8") as outbox:
        print(text, file=outbox)
    return "Sent."


support = Agent(
    "support",
    model=os.environ.get("MODEL") or EXAMPLE_MODEL,
    system_prompt=(
        "You help customers with late parcels. Ask for the order's number if you lack it, and "
        "track it. Say when it is due, sleep until then, and mail to ask whether it has come."
    ),
    tools=[track, send_mail, ask_user_tool(), sleep_tool(longest=timedelta(days=14))],
)
