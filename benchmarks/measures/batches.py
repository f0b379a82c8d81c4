"""How a batch grows with its size, and what it leaves for a reply that someone is waiting for."""

import asyncio
from statistics import median
from typing import NamedTuple

from benchmarks.contestants.perdure import Perdure
from benchmarks.measures.replies import warm_up
from benchmarks.options import Options
from benchmarks.report import Section, Target, number
from benchmarks.script import ANSWER, Cue, expect, now
from benchmarks.stage import Stage, note
from perdure.contracts.internal import BATCH_WORKFLOW

_SECONDS_BETWEEN_REPLIES = 3


class Finding(NamedTuple):
    seconds: float
    longest_history: int
    alone: float
    beside: list[float]


async def measure(stage: Stage, options: Options) -> Section:
    rows = [("Items", "Seconds", "Longest history, events", "Worker, MB", "Another reply, ms")]
    sizes, seconds = (options.batch // 10, options.batch), []
    for size in sizes:
        async with stage.player(options.soloist, layout=2) as player:
            await warm_up([player], options)
            note(f"A batch of {size:,}...")
            found = await player.client.run(_run, size, patience=60 + size)
            memory = player.worker.process.memory_info().rss / 1e6
        seconds.append(found.seconds)
        beside = f"{number(median(found.beside))}, at worst {number(max(found.beside))}"
        figures = map(number, (found.seconds, found.longest_history, memory))
        rows.append((f"{size:,}", *figures, f"{beside}; alone {number(found.alone)}"))
    growth, in_full = seconds[1] / seconds[0], options.batch >= 10_000
    return Section(
        f"Batches: {options.soloist}",
        rows,
        "Each item is one model call, and ten run at once. The history is that of the batch's own "
        "workflow. The other reply is the same as an item, and is started every few seconds.",
        [Target.judge("batch: time for ten times the items", growth, "≤", 11, in_full=in_full)],
    )


async def _run(perdure: Perdure, size: int) -> Finding:
    async def time_reply() -> float:
        began = now()
        expect("The result", await perdure.reply(Cue(), lambda _: None), ANSWER)
        return now() - began

    client, alone = perdure.client, median([await time_reply() for _ in range(5)])
    began, beside = now(), []
    batch = await client.batch(perdure.agent, (str(Cue()) for _ in range(size)))
    results = asyncio.create_task(batch.results())
    while not results.done():
        beside.append(await time_reply())
        await asyncio.wait([results], timeout=_SECONDS_BETWEEN_REPLIES)
    seconds = (now() - began) / 1000
    expect("The results", [result.text for result in results.result()], [ANSWER] * size)
    query = f"WorkflowType = '{BATCH_WORKFLOW}' AND TaskQueue = '{client.task_queue}'"
    runs = client.temporal.list_workflows(query)
    handles = [client.temporal.get_workflow_handle(r.id, run_id=r.run_id) async for r in runs]
    longest = max([(await handle.describe()).history_length for handle in handles])
    return Finding(seconds, longest, alone, beside)
