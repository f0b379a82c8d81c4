"""Every night, each ticket of a file is triaged, at a rate that the provider allows.

    perdure dev examples/triage.py
    perdure schedule nightly night_shift "Triage the tickets." --cron "0 4 * * *"

Or at once: perdure batch examples/triage.py examples/tickets.jsonl --agent triage
Set TICKETS to choose the file, and OPENAI_MODEL to choose the model.
"""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from datetime import timedelta
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from perdure import Agent, Client, Later, NotFound, RateLimit, ReplyContext, ToolContext, tool
from perdure.models import EXAMPLE_MODEL, OpenAIResponsesModel

TICKETS = Path(os.environ.get("TICKETS") or Path(__file__).with_name("tickets.jsonl"))

model = OpenAIResponsesModel(
    os.environ.get("OPENAI_MODEL") or EXAMPLE_MODEL.partition(":")[2],
    rate_limit=RateLimit(concurrent=5, per_minute=200),  # across all workers
)


class Verdict(BaseModel):
    team: Literal["billing", "product", "operations"]
    is_urgent: bool


triage = Agent("triage", model=model, system_prompt="Triage this ticket.", output_type=Verdict)


@asynccontextmanager
async def connect(ctx: ReplyContext) -> AsyncIterator[Client]:
    async with await Client.connect() as client:
        yield client


@tool(idempotent=True, permission="allow")
async def triage_tickets(ctx: ToolContext[Client]) -> str:
    """Triage all of the tickets, and list the urgent ones."""
    # The key is the same each time that this call runs, so each night has one batch.
    try:
        batch = await ctx.deps.get_batch(ctx.idempotency_key)
    except NotFound:
        tickets = filter(str.strip, TICKETS.read_text(encoding="utf-8-sig").split("\n"))
        batch = await ctx.deps.batch(triage, tickets, id=ctx.idempotency_key)
    if not (progress := await batch.progress()).is_done:
        raise Later(timedelta(seconds=2))  # it holds no worker, and asks no model
    results = await batch.results(Verdict)
    urgent = [
        f"ticket {number} ({result.output.team})"
        for number, result in enumerate(results, 1)
        if result.output and result.output.is_urgent
    ]
    return f"{progress}. Urgent: {', '.join(urgent) or 'none'}."


night_shift = Agent(
    "night_shift",
    model=model,
    system_prompt="Triage the tickets, and write a short report for the morning.",
    tools=[triage_tickets],
    deps=connect,
)
