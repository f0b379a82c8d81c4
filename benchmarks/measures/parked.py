"""What replies that wait for an approval cost their worker, and how fast they wake."""

import asyncio
from contextlib import aclosing
from dataclasses import replace

from benchmarks.contestants.perdure import Perdure
from benchmarks.measures.replies import warm_up
from benchmarks.options import Options
from benchmarks.processes import idle_cpu
from benchmarks.report import Section, Target, number, summary
from benchmarks.script import ANSWER, Cue, WrongOutcome, expect, now
from benchmarks.stage import Player, Stage, note

_AT_ONCE = 32
_SETTLE_SECONDS, _IDLE_SECONDS = 3, 5


async def measure(stage: Stage, options: Options) -> Section:
    async with stage.player(options.soloist, layout=2) as player:
        await warm_up([player], options)
        before = _megabytes(player)
        note(f"Parking {options.parked:,} replies...")
        began, seconds = now(), options.park_seconds
        cues = await player.client.run(park_all, options.parked, seconds, patience=seconds + 120)
        rate = 1000 * len(cues) / (now() - began)
        await asyncio.sleep(_SETTLE_SECONDS)
        [cpu] = await idle_cpu([player.worker], _IDLE_SECONDS)
        memory = _megabytes(player)
        expect("The tool runs before any approval", await player.audit([]), {})
        sample = min(options.wakes, len(cues) // 2)
        if not sample:
            raise WrongOutcome("There is no oldest and newest reply. Give --parked 2 or more.")
        newest = [await _time_wake(player, cue) for cue in cues[-sample:]]
        oldest = [await _time_wake(player, cue) for cue in cues[:sample]]
    slowest, in_full = max(newest + oldest), len(cues) >= 10_000
    rows = [
        ("Measure", "Figure"),
        ("Worker's RSS before, MB", number(before)),
        ("Worker's RSS, MB", number(memory)),
        ("Worker's CPU, % of a core", f"{cpu:.1f}"),
        (f"Waking the newest {sample}, ms", summary(newest)),
        (f"Waking the oldest {sample}, ms", summary(oldest)),
        ("Slowest wake, ms", number(slowest)),
    ]
    return Section(
        f"{len(cues):,} parked replies: {options.soloist}",
        rows,
        f"They were parked at {number(rate)} a second, in {len(cues) / rate:,.0f} s. "
        "A wake runs from `confirm` to the tool's start. "
        " Once there are more than the worker caches, the oldest wake by replay.",
        [
            Target.judge("parked: worker's RSS, MB", memory, "<", 300, in_full=in_full),
            Target.judge("parked: worker's CPU, % of a core", cpu, "<", 1, in_full=in_full),
            Target.judge("parked: slowest wake, ms", slowest, "<", 200, in_full=in_full),
        ],
        {"parked": len(cues), "newest": newest, "oldest": oldest},
    )


async def measure_many(stage: Stage, options: Options) -> Section:
    """This takes hours on a small machine, and so is no part of the usual run."""
    return await measure(stage, replace(options, parked=100_000, park_seconds=6 * 3600))


def _megabytes(player: Player) -> float:
    return player.worker.process.memory_info().rss / 1e6


async def _time_wake(player: Player, cue: Cue) -> float:
    confirmed = await player.client.run(_wake, cue)
    [started] = (await player.audit([cue]))[cue.id]
    return started - confirmed


async def park_all(perdure: Perdure, count: int, seconds: int) -> list[Cue]:
    """Park as many as the time allows, and return them oldest first."""
    cues: list[Cue] = []
    deadline = now() + 1000 * seconds

    async def keep_parking() -> None:
        while len(cues) < count and now() < deadline:
            cues.append(cue := Cue(steps=1))
            await _park(perdure, cue)

    await asyncio.gather(*(keep_parking() for _ in range(_AT_ONCE)))
    return cues


async def _park(perdure: Perdure, cue: Cue) -> None:
    reply = await perdure.client.start(perdure.asking_agent, str(cue), session=cue.id)
    async with aclosing(reply.events()) as events:
        async for event in events:
            if event.type == "REQUIRE_USER_CONFIRM":
                return
    raise WrongOutcome(f"{reply} ended without asking.")


async def _wake(perdure: Perdure, cue: Cue) -> float:
    """Approve a reply's call, see it to its end, and return when the approval began."""
    reply = await perdure.client.reply(cue.id)
    [call] = await perdure.client.pending(cue.id)
    confirmed = now()
    await reply.confirm(call.id)
    expect("The result", (await reply.result()).text, ANSWER)
    return confirmed
