"""What one reply with a slow model and a slow tool is billed and stored as."""

import asyncio
import re
import sqlite3
import urllib.request
from collections import Counter
from contextlib import closing

from temporalio.client import Client

from benchmarks.contestants import FIRST_RELEASE, FLOOR, LANGGRAPH, PERDURE, Seat
from benchmarks.measures.replies import play
from benchmarks.options import Options
from benchmarks.report import Section, Target, number
from benchmarks.script import MODEL_SECONDS, TOOL_SECONDS, Cue
from benchmarks.stage import Stage, note

_STEPS, _REPLIES = 10, 8
_SECONDS_TO_SETTLE = 3
# The server counts these by Temporal Cloud's rules, for those who mean to move there.
_ACTIONS = re.compile(r'^(?:temporal_)?action(?:_total)?\{(.*namespace="default".*)\} (\S+)', re.M)
_KIND = re.compile(r'action_type="(?:grpc_|command_)?([^"]*)"')


async def measure(stage: Stage, options: Options) -> Section:
    rows = [("Contestant", "Actions", "Temporal's history, KB", "Own store, KB", "Actions by kind")]
    actions = {}
    temporal = await Client.connect(stage.temporal)
    for name in [FIRST_RELEASE, *(one for one in options.contestants if one != FLOOR)]:
        async with stage.player(name, layout=1) as player:
            await play(player, [Cue()])  # so that its tables are there
            await asyncio.sleep(_SECONDS_TO_SETTLE)
            kinds_before = _actions_by_kind(stage)
            before = (
                billed_actions(stage),
                await _history(temporal, player.seat),
                _stored(player.seat),
            )
            await play(player, [Cue(steps=_STEPS, is_slow=True) for _ in range(_REPLIES)])
            await asyncio.sleep(_SECONDS_TO_SETTLE)
            after = (
                billed_actions(stage),
                await _history(temporal, player.seat),
                _stored(player.seat),
            )
            kinds = (_actions_by_kind(stage) - kinds_before).most_common()
        actions[name], *sizes = ((b - a) / _REPLIES for a, b in zip(before, after, strict=True))
        billed = "" if name == LANGGRAPH else number(actions[name])
        kilobytes = (number(size / 1000) if size else "" for size in sizes)
        by_kind = ", ".join(f"{kind} {number(count / _REPLIES)}" for kind, count in kinds)
        rows.append((name, billed, *kilobytes, by_kind))
        note(" ".join(rows[-1]))
    share = actions[PERDURE] / actions[FIRST_RELEASE] if PERDURE in actions else None
    return Section(
        f"One reply of {_STEPS} steps, with model calls of {MODEL_SECONDS} s and tools of "
        f"{TOOL_SECONDS} s",
        rows,
        f"The mean of {_REPLIES}, each with one subscriber. Actions are the server's own count.",
        [Target.judge("actions / those of the first release", share, "≤", 0.5)] if share else [],
    )


def billed_actions(stage: Stage) -> float:
    return _actions_by_kind(stage).total()


def _actions_by_kind(stage: Stage) -> Counter[str]:
    kinds: Counter[str] = Counter()
    with urllib.request.urlopen(stage.metrics) as response:
        for labels, count in _ACTIONS.findall(response.read().decode()):
            kinds["".join(_KIND.findall(labels))] += round(float(count))
    return kinds


async def _history(temporal: Client, seat: Seat) -> int:
    runs = temporal.list_workflows(f"TaskQueue = '{seat.task_queue}'")
    return sum([run.raw_info.history_size_bytes async for run in runs])


def _stored(seat: Seat) -> int:
    if not seat.database.exists():
        return 0
    used = "(page_count - freelist_count) * page_size"
    tables = "pragma_page_count, pragma_freelist_count, pragma_page_size"
    with closing(sqlite3.connect(seat.database)) as database:
        return database.execute(f"SELECT {used} FROM {tables}").fetchone()[0]
