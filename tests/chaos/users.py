"""People who talk to the agents: they answer, answer twice, answer too late, and interrupt."""

import asyncio
from collections import Counter
from contextlib import suppress
from random import Random
from uuid import uuid4

from temporalio.service import RPCError

from perdure import InputRefused, ServerUnavailable, SessionBusy
from perdure.core.errors import StoreUnavailable
from tests.chaos.plans import random_plan, write_plan
from tests.chaos.watching import Watched

_REPLIES_PER_SESSION = 3
# When an old signal may come again.
_MOMENTS = ("TOOL_RESULT_START", "MODEL_CALL_START", "REPLY_END")


class Users:
    def __init__(self, client, ledger, settings):
        self.sessions = {}
        """The `Watched` replies of each."""
        self.counts = Counter()
        self.go_home = False
        self._client, self._ledger, self._settings = client, ledger, settings

    async def talk(self):
        """Be one user, who holds one session after another."""
        while not self.go_home:
            session = f"session-{len(self.sessions)}"
            self.sessions[session] = []
            await self._converse(session, Random(f"{self._settings.seed} {session}"))

    async def _converse(self, session, random):
        write_plan(self._ledger.folder, session, random_plan(random, _REPLIES_PER_SESSION))
        agent, sent = self._settings.execution, []
        if agent == "mixed":
            agent = random.choice(["activities", "local"])
        for number in range(_REPLIES_PER_SESSION):
            if not self.go_home:
                ids = {"session": session, "reply_id": f"{session}-reply-{number}"}
                reply = await _insist(self._client.start, agent, "Go on.", **ids)
                self.sessions[session].append(watched := Watched(reply))
                await self._attend(watched, sent, random.random())

    async def _attend(self, watched, sent, seed):
        """See a reply through. `sent` has the session's signals, which may all come again."""
        reply, random = watched.reply, Random(seed)
        interrupt_at = random.randint(1, 90) if random.random() < self._settings.interrupts else 0

        def react(event):
            if event.offset == interrupt_at:
                group.create_task(self._interrupt(watched))
            if event.type.startswith("REQUIRE_"):
                [call] = event.tool_calls
                dice = Random(f"{seed} {call.id} {call.rerun}")
                group.create_task(self._answer(reply, call, sent, dice))
            if sent and event.type in _MOMENTS and random.random() < 0.15:
                group.create_task(self._repeat(reply, "late signals", *random.choice(sent)))

        async with asyncio.TaskGroup() as group:
            await watched.follow(react)
        sent.append(("interrupt", {"reply_id": reply.id}))  # it must not stop the next reply

    async def _interrupt(self, watched):
        watched.was_interrupted = True
        self.counts["interrupts"] += 1
        await _insist(watched.reply.interrupt)

    async def _answer(self, reply, call, sent, random):
        await asyncio.sleep(random.choice([0, 0, 0.5]))
        signal, answer = self._decide(reply, call, random)
        sent.append((signal, answer))
        async with asyncio.TaskGroup() as group:
            if random.random() < 0.3:
                group.create_task(self._repeat(reply, "duplicate signals", signal, answer))
            if random.random() < 0.1:  # someone else, who may see it differently
                other = self._decide(reply, call, random)
                group.create_task(self._repeat(reply, "duplicate signals", *other))
            with suppress(InputRefused):  # another answer won, or the reply was interrupted
                await _insist(reply.answer, [answer])

    def _decide(self, reply, call, random):
        """A signal, noted in the ledger before anyone can act on it."""
        ids, roll = {"session": reply.session, "call": call.id}, random.random()
        if call.state == "submitted" or (call.outcome_unknown and roll > 0.75):
            self._ledger.note("submission", mark=(mark := uuid4().hex[:10]), **ids)
            return "external_result", {"call_id": call.id, "output": f"receipt:{mark}"}
        if roll < 0.2:
            self._ledger.note("denial", **ids)
            return "confirm", {"call_id": call.id, "confirmed": False}
        self._ledger.note("approval", rerun=call.rerun, **ids)
        return "confirm", {"call_id": call.id, "confirmed": True, "rerun": call.rerun or None}

    async def _repeat(self, reply, kind, signal, payload):
        """Straight to Temporal, past the client's own checks."""
        with suppress(RPCError):
            await self._client.temporal.get_workflow_handle(reply.session).signal(signal, payload)
            self.counts[kind] += 1


async def _insist(request, *arguments, **options):
    """Try until no outage is in the way. The run's time bound ends this."""
    while True:
        with suppress(ServerUnavailable, StoreUnavailable, SessionBusy):
            return await request(*arguments, **options)
        await asyncio.sleep(0.2)
