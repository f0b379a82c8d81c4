"""Batches and a schedule that run through the faults. Each reply pays, sleeps and is handed on."""

import asyncio
from collections import Counter
from contextlib import suppress
from datetime import datetime
from itertools import count

from perdure import Agent, InputRefused, RateLimit, ToolContext, sleep_tool, tool
from perdure.testing import ScriptedModel, call
from tests.chaos.checks import OTHER, REPEATED, STUCK, Breach
from tests.chaos.ledger import Ledger
from tests.chaos.users import insist

_ITEMS, _SECONDS_A_FIRING = 6, 10


@tool(permission="allow", rate_limit=RateLimit(concurrent=2))
async def settle(ctx: ToolContext, half: int) -> str:
    Ledger().note("settlement", of=ctx.session, by=ctx.agent, call=ctx.call_id)
    return "settled"


def agents(execution):
    first, second = (call("settle", half=half) for half in (1, 2))  # a very repeat would ask
    turns = [first, call("sleep", seconds=1), call(f"transfer_to_closer-{execution}")]
    options = {"execution": execution, "model": ScriptedModel(turns, second, "Done.")}
    closer = Agent(f"closer-{execution}", tools=[settle], **options)
    return Agent(f"opener-{execution}", tools=[settle, sleep_tool()], handoffs=[closer], **options)


class LongWork:
    def __init__(self, client, users, ledger, settings):
        self._client, self._users, self._ledger = client, users, ledger
        is_mixed = settings.execution == "mixed"
        self._executions = ["activities", "local"] if is_mixed else [settings.execution]
        self._schedule = client.temporal.get_schedule_handle("chaos")

    async def schedule(self):
        agent, labels = f"opener-{self._executions[0]}", {"job": "schedule"}
        await self._client.schedule("chaos", agent, "Go.", every=_SECONDS_A_FIRING, labels=labels)

    async def keep_going(self):
        async with asyncio.TaskGroup() as group:
            clerk = group.create_task(self._settle_doubts())
            await self._send_batches()
            clerk.cancel()

    async def _settle_doubts(self):
        """Nobody attends these replies, so a payment in doubt would hold the next for good."""
        while True:
            for job in ("batch", "schedule"):
                for doubt in await insist(self._client.unsettled, labels={"job": job}):
                    paid = self._ledger.find("settlement", of=doubt.session, call=doubt.id)
                    self._ledger.note("looked into", of=doubt.session, call=doubt.id)
                    with suppress(InputRefused):  # an outage hid that it had been settled
                        await insist(
                            self._client.settle, doubt.session, doubt.id, happened=bool(paid)
                        )
            await asyncio.sleep(0.5)

    async def _send_batches(self):
        """One batch after another, each sent twice, until the users go home."""
        for number in count():
            agent = f"opener-{self._executions[number % len(self._executions)]}"
            options = {"id": f"batch-{number}", "concurrency": 2, "labels": {"job": "batch"}}
            for _ in range(2):
                batch = await insist(self._client.batch, agent, ["Go."] * _ITEMS, **options)
            await insist(batch.wait)
            if self._users.go_home:
                break
        await self._schedule.pause()
        while len(await self._sessions("schedule", has_ended=True)) < await self._firings():
            await asyncio.sleep(0.2)

    async def check(self, ledger):
        """The counts of what was done, and the breaches."""
        fired, items = await self._sessions("schedule"), await self._sessions("batch")
        expected = await self._firings(), _ITEMS * len(await self._client.batches(limit=10**6))
        found = []
        if (len(fired), len(items)) != expected:
            found.append(
                (OTHER, "jobs", f"{expected} firings and items made {len(fired), len(items)}")
            )
        settled = Counter((note.of, note.by) for note in ledger.find("settlement"))
        for session in fired + items:
            found += [
                (kind, session.id, what) async for kind, what in self._check(session, settled)
            ]
        counts = Counter({"firings": len(fired), "items of batches": len(items)})
        return counts, [Breach(*one) for one in found]

    async def _check(self, session, settled):
        if len(replies := await self._client.replies(session.id)) != 1:
            yield REPEATED if replies else STUCK, f"it has {len(replies)} replies"
        if session.finished_reason != "completed":
            yield STUCK if session.status != "ended" else OTHER, f"it is as {replies}"
            return
        events = await self._client.stored_events(session.id, session.reply_id)
        [handoff, *more] = [event for event in events if event.type == "HANDOFF"]
        first, sleep, _, second = [event for event in events if event.type == "TOOL_RESULT_END"]
        for agent, result in ((handoff.from_agent, first), (handoff.to_agent, second)):
            if (times := settled[session.id, agent]) > 1:
                yield REPEATED, f"{agent} settled {times} times"
            elif result.state == "success" and not times:
                yield OTHER, f"{agent} never settled, but is said to have"
        if first.outcome_unknown:
            looks = self._ledger.find("looked into", of=session.id, call=first.tool_call_id)
            later = self._ledger.find("settlement", of=session.id, by=handoff.to_agent)
            if later and not (looks and looks[0].at < later[0].at):
                yield REPEATED, "it paid again while its first payment was in doubt"
        [due] = [event.value["wakes_at"] for event in events if event.type == "CUSTOM"]
        if more or sleep.state != "success" or sleep.created_at < datetime.fromisoformat(due):
            yield OTHER, f"it slept until {sleep.created_at}, not {due}, or was handed on twice"

    async def _sessions(self, job, has_ended=False):
        found = await self._client.sessions(labels={"job": job}, limit=10**6)
        return [one for one in found if one.finished_reason or not has_ended]

    async def _firings(self):
        """How many were not skipped."""
        made = (await self._schedule.describe()).info.num_actions
        return made - (await insist(self._client.get_schedule, "chaos")).skipped
