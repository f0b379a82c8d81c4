"""How long a token takes from the model to a subscriber in another process, under load."""

import asyncio

from benchmarks.contestants import Contestant
from benchmarks.measures.replies import warm_up
from benchmarks.model_server import TICKS_PER_SECOND
from benchmarks.options import Options
from benchmarks.report import Section, Target, number, percentile
from benchmarks.script import Cue, WrongOutcome, expect, now
from benchmarks.stage import Stage

Stream = list[tuple[float, float]]
"""When each token was sent, and when it was heard."""


async def measure(stage: Stage, options: Options) -> Section:
    cues = [Cue(ticks=options.stream_seconds * TICKS_PER_SECOND) for _ in range(options.streams)]
    async with stage.player(options.soloist, layout=2) as player:
        await warm_up([player], options)
        streams = await player.client.run(_follow_all, cues, patience=options.stream_seconds + 120)
    # The steady state: every reply has been heard from, and none has sent its last token.
    first = max(stream[0][1] for stream in streams)
    last = min(stream[-1][0] for stream in streams)
    delays = [heard - sent for stream in streams for sent, heard in stream if first < sent < last]
    if not delays:
        raise WrongOutcome("One reply ended before all had begun. Raise --stream-seconds.")
    p50, p99, slowest = (percentile(delays, rank) for rank in (50, 99, 100))
    return Section(
        f"Token delay: {options.soloist}, {len(cues)} replies at {TICKS_PER_SECOND} tokens/s",
        [("p50, ms", "p99, ms", "Slowest, ms"), (number(p50), number(p99), number(slowest))],
        f"Over {len(delays):,} tokens, in the {(last - first) / 1000:.1f} s when all streamed.",
        [Target.judge("token delay, p99, ms", p99, "≤", 50, in_full=len(cues) >= 150)],
        {"delays": [round(delay, 2) for delay in delays]},
    )


async def _follow_all(contestant: Contestant, cues: list[Cue]) -> list[Stream]:
    return await asyncio.gather(*(_follow(contestant, cue) for cue in cues))


async def _follow(contestant: Contestant, cue: Cue) -> Stream:
    deltas: list[tuple[float, str]] = []
    result = await contestant.reply(cue, lambda text: deltas.append((now(), text)))
    expect("The streamed text", "".join(text for _, text in deltas), result)
    # A delta may hold several tokens. Each ends with a space.
    heard = [at for at, text in deltas for _ in range(text.count(" "))]
    expect("The count of tokens", len(heard), cue.ticks)
    return list(zip(map(float, result.split()), heard, strict=True))
