"""Running replies, timing them and checking them."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass

from benchmarks.contestants import Contestant
from benchmarks.options import Options
from benchmarks.script import ANSWER, Cue, expect, now
from benchmarks.stage import Player, note


@dataclass(frozen=True)
class Timing:
    began: float
    first_token: float
    ended: float


async def play(player: Player, cues: Sequence[Cue]) -> list[Timing]:
    """Run some replies at once. A reply with the wrong text or count of tool runs raises."""
    timings = await player.client.run(time_replies, cues)
    await player.audit(cues)
    return timings


async def warm_up(players: Sequence[Player], options: Options) -> None:
    """Get the lazy imports, the schemas and the first connections out of the way."""
    for player in players:
        await play(player, [Cue(steps=3) for _ in range(4)])
        await play(player, [Cue(steps=10)])
    if options.pause:
        note("Warm. Press Enter to measure.")
        input()


async def time_replies(contestant: Contestant, cues: Sequence[Cue]) -> list[Timing]:
    return await asyncio.gather(*(_time_reply(contestant, cue) for cue in cues))


async def _time_reply(contestant: Contestant, cue: Cue) -> Timing:
    heard: list[tuple[float, str]] = []
    began = now()
    result = await contestant.reply(cue, lambda text: heard.append((now(), text)))
    ended = now()
    expect("The result", result, ANSWER)
    expect("The streamed text", "".join(text for _, text in heard), ANSWER)
    return Timing(began, next(at for at, text in heard if text), ended)
