"""What `PERDURE_KEYS` adds to a reply of ten steps."""

import os
import statistics
from contextlib import AsyncExitStack
from unittest import mock

from benchmarks.contestants import PERDURE, PERDURE_LOCAL
from benchmarks.measures.replies import play, warm_up
from benchmarks.options import Options
from benchmarks.report import Section, Target, number, summary
from benchmarks.script import Cue
from benchmarks.stage import Player, Stage
from perdure.plumbing.keys import create_key

# Two processes of the same code differ by a percent or two, so both are started several times.
_STARTS = 4


async def measure(stage: Stage, options: Options) -> Section:
    rows = [("", "No keys, ms", "With keys, ms", "Added, %", "Added processor time, ms")]
    targets, samples = [], {}
    for name in (one for one in (PERDURE, PERDURE_LOCAL) if one in options.contestants):
        runs = [await _pairs(stage, options, name) for _ in range(_STARTS)]
        plain, keyed = ([time for run in runs for time in run[which]] for which in (0, 1))
        cpu = statistics.mean(run[2] for run in runs)
        added = statistics.median(100 * (b / a - 1) for a, b in zip(plain, keyed, strict=True))
        rows.append((name, summary(plain), summary(keyed), number(added), number(cpu)))
        targets.append(Target.judge(f"Encryption adds to ten steps of {name}, %", added, "≤", 5))
        samples[name] = {"plain": plain, "keyed": keyed}
    return Section("Encryption, on ten tool steps", rows, targets=targets, samples=samples)


async def _pairs(
    stage: Stage, options: Options, name: str
) -> tuple[list[float], list[float], float]:
    """The two take turns at going first, so that the machine's drift is the same for both."""
    async with AsyncExitStack() as stack:
        players = [await stack.enter_async_context(stage.player(name, 1))]
        with mock.patch.dict(os.environ, PERDURE_KEYS=create_key()):
            players.append(await stack.enter_async_context(stage.player(name, 1)))
        await warm_up(players, options)
        times: list[list[float]] = [[], []]
        before = list(map(_processor_ms, players))
        for pair in range(options.pairs):
            for which in (pair % 2, 1 - pair % 2):
                [timing] = await play(players[which], [Cue(steps=10)])
                times[which].append(timing.ended - timing.began)
        plain, keyed = (_processor_ms(one) - was for one, was in zip(players, before, strict=True))
    return times[0], times[1], (keyed - plain) / options.pairs


def _processor_ms(player: Player) -> float:
    return 1000 * sum(player.worker.process.cpu_times()[:2])
