"""Whether a step costs more, in time or in bytes, as a reply grows."""

import sqlite3
from collections.abc import Sequence
from contextlib import closing
from itertools import pairwise
from pathlib import Path
from statistics import mean, median

from benchmarks.contestants.perdure import Perdure
from benchmarks.measures.replies import time_replies, warm_up
from benchmarks.options import Options
from benchmarks.report import Section, Target, number, summary
from benchmarks.script import Cue, expect, now
from benchmarks.stage import LAYOUTS, Player, Stage
from perdure.models import CallChunk, ModelRequest, ToolSchema

_EARLY = 10
_REACH = 8  # a step's window holds this many neighbours on each side
_ADAPTER_CALLS = 21
_ROUNDS = 3


async def measure(stage: Stage, options: Options) -> Section:
    late, layout = options.long_steps, options.layouts[0]
    costs: list[float] = []
    windows: tuple[list[float], list[float]] = [], []
    async with stage.player(options.soloist, layout) as player:
        await warm_up([player], options)
        for _ in range(_ROUNDS):
            # The early steps are the next reply's, so that the machine has no time to drift.
            long_costs, long_bytes = await _run(player, long := Cue(steps=late + _REACH + 1))
            short = Cue(steps=max(late // 5, _EARLY + _REACH + 1))
            short_costs, short_bytes = await _run(player, short)
            windows[0].extend(_around(_EARLY, short_costs))
            windows[1].extend(_around(late, long_costs))
            costs += long_costs
        sending = await player.client.run(_time_adapter, long.id, [_EARLY, late])
    early_cost, late_cost = map(median, windows)
    early_send, late_send = map(median, sending)
    net_cost = late_cost - (late_send - early_send)
    net_ratio, growth, in_full = net_cost / early_cost, long_bytes / short_bytes, late == 500
    rows = [
        ("", f"Step {_EARLY}", f"Step {late}", "Ratio"),
        ("A step, ms", *map(summary, windows), number(late_cost / early_cost)),
        ("The adapter alone, ms", *map(summary, sending), number(late_send / early_send)),
        ("A step, less the adapter's growth, ms", *map(number, (early_cost, net_cost, net_ratio))),
    ]
    return Section(
        f"A long reply: {options.soloist}, {LAYOUTS[layout]}",
        rows,
        f"A step is the time from one tool start to the next, over {len(windows[0])} steps each. "
        f"The mean of all is {number(mean(costs))} ms, and the slowest {number(max(costs))} ms. "
        f"The store grows by {number(short_bytes)} bytes a step in a reply of {short.steps} steps, "
        f"and by {number(long_bytes)} in one of {long.steps}.",
        [
            Target.judge(f"step {late} / step 10, net", net_ratio, "≤", 1.3, in_full=in_full),
            # Linear growth gives 1, give or take a few pages. Quadratic growth gives 5.
            Target.judge(
                f"store bytes a step, at {late} / at {short.steps}",
                growth,
                "≤",
                1.1,
                in_full=in_full,
            ),
        ],
        {"steps": costs, "adapter": sending, "bytes_per_step": [short_bytes, long_bytes]},
    )


def _around(step: int, costs: list[float]) -> list[float]:
    return costs[step - 1 - _REACH : step + _REACH]


async def _run(player: Player, cue: Cue) -> tuple[list[float], float]:
    """The time of each step, and the bytes that a step adds to the store."""
    before = _bytes_in(player.seat.database)
    await player.client.run(time_replies, [cue], patience=60 + cue.steps / 2)
    starts = (await player.audit([cue]))[cue.id]
    grown = _bytes_in(player.seat.database) - before
    return [later - earlier for earlier, later in pairwise(starts)], grown / cue.steps


def _bytes_in(database: Path) -> int:
    """Pages in use, indexes included. The files' sizes would depend on the last checkpoint."""
    with closing(sqlite3.connect(database)) as connection:
        pages, free, size = (
            connection.execute(f"PRAGMA {name}").fetchone()[0]
            for name in ("page_count", "freelist_count", "page_size")
        )
    return (pages - free) * size


async def _time_adapter(perdure: Perdure, session: str, steps: Sequence[int]) -> list[list[float]]:
    """Send again the requests that followed these steps, with nothing around the adapter."""
    agent = perdure.agent
    prompt, answer = await perdure.client.history(session)
    tools = [ToolSchema(tool.name, tool.description, tool.input_schema) for tool in agent.tools]
    requests = [
        ModelRequest(
            model=agent.model,
            system_prompt=agent.system_prompt,
            messages=[prompt, answer.but(content=answer.content[: 2 * step])],  # call and result
            tools=tools,
        )
        for step in steps
    ]
    times: list[list[float]] = [[] for _ in steps]
    for _ in range(_ADAPTER_CALLS):
        for request, own in zip(requests, times, strict=True):
            began = now()
            chunks = [chunk async for chunk in agent.model.generate(request)]
            own.append(now() - began)
            expect("A call in the response", any(isinstance(c, CallChunk) for c in chunks), True)
    return times
