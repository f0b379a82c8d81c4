"""What it is billed to wait: behind a parked reply, and for a batch's parked item."""

import asyncio

from temporalio.client import Client

from benchmarks.contestants.perdure import Perdure
from benchmarks.measures.cost import billed_actions
from benchmarks.measures.parked import park_all
from benchmarks.options import Options
from benchmarks.report import Section, Target, number
from benchmarks.script import Cue
from benchmarks.stage import Stage

_REPLIES, _QUEUED = 5, 3
# The beat that reports the last work comes up to 5.5 s after that work, and only once.
_SETTLE_SECONDS, _WATCHED_SECONDS = 8, 130
_DAY = 86_400


async def measure(stage: Stage, options: Options) -> Section:
    async with stage.player(options.soloist, layout=2) as player:
        await player.client.run(_pile_up)
        await asyncio.sleep(_SETTLE_SECONDS)
        before = billed_actions(stage)
        await asyncio.sleep(_WATCHED_SECONDS)
        actions = billed_actions(stage) - before
        timers = await _open_timers(await Client.connect(stage.temporal), player.seat.task_queue)
    daily = (actions * _DAY / _WATCHED_SECONDS + sum(_DAY / one for one in timers)) / (2 * _REPLIES)
    return Section(
        f"{_REPLIES} parked replies with {_QUEUED} messages behind each, and as many parked items",
        [
            ("Measure", "Figure"),
            (f"Actions in {_WATCHED_SECONDS} s", number(actions)),
            ("Open timers", number(len(timers))),
        ],
        "The server counts the actions. An open timer counts as if it were set anew each time.",
        [Target.judge("actions a day for each parked reply", daily, "≤", 1)],
    )


async def _pile_up(perdure: Perdure) -> None:
    client, agent = perdure.client, perdure.asking_agent
    for cue in await park_all(perdure, _REPLIES, seconds=60):
        for _ in range(_QUEUED):
            await client.start(agent, str(Cue()), session=cue.id, on_busy="queue")
    batch = await client.batch(agent, [str(Cue(steps=1)) for _ in range(_REPLIES)])
    while (await batch.progress()).parked < _REPLIES:
        await asyncio.sleep(0.1)


async def _open_timers(temporal: Client, task_queue: str) -> list[float]:
    """The length of each, in seconds."""
    lengths = []
    async for run in temporal.list_workflows(f"TaskQueue = '{task_queue}'"):
        timers = {}
        async for event in temporal.get_workflow_handle(run.id).fetch_history_events():
            started = event.timer_started_event_attributes
            timers[started.timer_id] = started.start_to_fire_timeout.ToTimedelta().total_seconds()
            timers.pop(event.timer_fired_event_attributes.timer_id, None)
            timers.pop(event.timer_canceled_event_attributes.timer_id, None)
        lengths += timers.values()
    return lengths
