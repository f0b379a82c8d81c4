"""How throughput grows with the workers when the model is slow, and where the processor goes."""

import asyncio
import random
from collections.abc import Iterable
from contextlib import AsyncExitStack, suppress
from dataclasses import replace
from statistics import median

import psutil

from benchmarks import contestants
from benchmarks.contestants import PERDURE, PERDURE_LOCAL, Contestant
from benchmarks.measures.replies import Timing, time_replies, warm_up
from benchmarks.options import Options
from benchmarks.processes import spawn
from benchmarks.report import Section, number
from benchmarks.script import MODEL_SECONDS, TOOL_SECONDS, Cue, now
from benchmarks.stage import Stage, note
from perdure.embedded.server_record import read_record
from tests.support.postgres import PostgresServer

_STEPS = 3
_UNLOADED = (_STEPS + 1) * MODEL_SECONDS + _STEPS * TOOL_SECONDS
_RAMP_SECONDS, _SECONDS = 2 * _UNLOADED, 3 * _UNLOADED
_PARTS = ("Workers", "Temporal", "Postgres", "Client")


async def measure(stage: Stage, options: Options) -> Section:
    rows = [("Contestant", "Workers", "Replies/s", "A reply, s", "Machine busy", *_PARTS)]
    for name in (one for one in (PERDURE, PERDURE_LOCAL) if one in options.contestants):
        for workers in (1, 2, 4):
            with PostgresServer() as postgres:
                rows.append(
                    (name, str(workers), *await _run(stage, postgres, name, workers, options))
                )
            note(" ".join(rows[-1]))
    return Section(
        f"{options.users} users, each with one reply of {_STEPS} slow steps after another",
        rows,
        f"With no load a reply takes {_UNLOADED} s. The store is Postgres. The last columns are "
        "milliseconds of processor time for each reply.",
    )


async def _run(
    stage: Stage, postgres: PostgresServer, name: str, workers: int, options: Options
) -> list[str]:
    stage = replace(stage, postgres=postgres.new_database())
    async with stage.player(name, layout=2) as player, AsyncExitStack() as stack:
        await warm_up([player], options)
        more = [spawn(contestants.enter, player.seat, True) for _ in range(workers - 1)]
        serving = [player.worker, *[await stack.enter_async_context(one) for one in more]]
        postmaster = int((postgres.folder / "data/postmaster.pid").read_text().split()[0])
        parts = (
            [one.process.pid for one in serving],
            [read_record(stage.home).pid],
            [postmaster],
            [player.client.process.pid],
        )
        load = asyncio.create_task(player.client.run(_keep_asking, options.users, patience=600))
        await asyncio.sleep(_RAMP_SECONDS)
        began, before, _ = now(), list(map(_cpu_ms, parts)), psutil.cpu_percent()
        await asyncio.sleep(_SECONDS)
        ended, after, busy = now(), list(map(_cpu_ms, parts)), psutil.cpu_percent()
        timings = await load
    # A reply that straddles the window counts by the share of its time that lies within.
    done = sum(
        max(min(t.ended, ended) - max(t.began, began), 0) / (t.ended - t.began) for t in timings
    )
    # Under overload no reply may end within the window, so all that touch it are timed.
    seconds = median(t.ended - t.began for t in timings if t.began < ended and t.ended > began)
    costs = ((b - a) / done for a, b in zip(before, after, strict=True))
    return [
        number(1000 * done / (ended - began)),
        number(seconds / 1000),
        f"{busy:.0f}%",
        *map(number, costs),
    ]


def _cpu_ms(pids: Iterable[int]) -> float:
    seconds = 0.0
    for root in map(psutil.Process, pids):
        for process in (root, *root.children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                seconds += sum(process.cpu_times()[:4])  # with the children that have ended
    return 1000 * seconds


async def _keep_asking(contestant: Contestant, users: int) -> list[Timing]:
    timings: list[Timing] = []
    deadline, dice = now() + 1000 * (_RAMP_SECONDS + _SECONDS), random.Random(0)

    async def user() -> None:
        await asyncio.sleep(dice.uniform(0, _UNLOADED))
        while now() < deadline:
            timings.extend(await time_replies(contestant, [Cue(steps=_STEPS, is_slow=True)]))

    await asyncio.gather(*(user() for _ in range(users)))
    return timings
