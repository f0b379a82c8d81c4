"""How long one owner's reply takes beside another's backlog."""

import asyncio
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext
from typing import Any, Literal, NamedTuple

from benchmarks.contestants import PERDURE, PERDURE_LOCAL
from benchmarks.model_server import TICKS_PER_SECOND
from benchmarks.options import Options
from benchmarks.processes import spawn
from benchmarks.report import Section, number
from benchmarks.script import MODEL, Cue, expect, now
from benchmarks.stage import Stage, note
from perdure import Agent, Client, Worker
from perdure.cli.process.garbage_collector import tune_garbage_collector
from perdure.models import OpenAIChatModel

Execution = Literal["activities", "local"]
_EXECUTIONS: dict[str, Execution] = {PERDURE: "activities", PERDURE_LOCAL: "local"}
# Each reply is one model call of about half a second.
_TICKS = TICKS_PER_SECOND // 2


class Finding(NamedTuple):
    alone_ms: float
    during_burst_ms: float
    after_burst_ms: float
    still_open: int
    load: float


async def measure(stage: Stage, options: Options) -> Section:
    rows = [
        ("Execution", "Owner", "Alone, ms", "In the burst, ms", "After it, ms", "Left", "Load"),
    ]
    for name, execution in _EXECUTIONS.items():
        # A reply of the backlog's own owner is served as any would be without fairness.
        for owner in ("large", "small") if name in options.contestants else ():
            place = (stage, f"fairness-{execution}-{owner}", execution)
            async with spawn(_enter, *place, options.slots), spawn(_enter, *place, 0) as client:
                found = await client.run(_compete, owner, options.backlog, patience=600)
            whose = "the same" if owner == "large" else "another"
            times = map(number, found[:3])
            rows.append((execution, whose, *times, str(found.still_open), f"{found.load:.1f}"))
            note(" ".join(rows[-1]))
    return Section(
        f"One reply beside a backlog of {options.backlog}, with max_concurrent={options.slots}",
        rows,
        "One reply is started just behind the backlog's starts, through the same client, and one "
        "once they have all opened. Left is how much of the backlog is open when both have ended.",
    )


@asynccontextmanager
async def _enter(
    stage: Stage, queue: str, execution: Execution, slots: int
) -> AsyncIterator[Client]:
    """A client, with a worker if it has slots."""
    agent = Agent("bench", model=OpenAIChatModel(MODEL), execution=execution)
    store = f"sqlite:///{stage.home}/{queue}.db"
    # What a worker does not take stays in Temporal's queues, where owners take turns.
    limits: dict[str, Any] = {"max_concurrent": slots, "max_concurrent_workflow_tasks": 2 * slots}
    async with (
        await Client.connect(stage.temporal, store=store, task_queue=queue) as client,
        Worker(client, [agent], grace=0, **limits) if slots else nullcontext(),
    ):
        tune_garbage_collector()  # as `perdure worker` does
        yield client


async def _compete(client: Client, owner: str, backlog: int) -> Finding:
    async def time_reply() -> float:
        began = now()
        reply = await client.start("bench", str(Cue(ticks=_TICKS)), owner=owner)
        expect("The count of tokens", len((await reply.result()).text.split()), _TICKS)
        return now() - began

    alone = min([await time_reply() for _ in range(3)])
    burst = asyncio.gather(
        *(client.start("bench", str(Cue(ticks=_TICKS)), owner="large") for _ in range(backlog))
    )
    during = asyncio.create_task(time_reply())
    await burst
    times = await asyncio.gather(during, time_reply())
    still_open = await client.sessions(status="running", limit=backlog)
    return Finding(alone, *times, len(still_open), os.getloadavg()[0])
