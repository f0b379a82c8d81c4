"""Killing and freezing things, at the moments when it hurts most."""

import asyncio
import time
from collections import Counter
from dataclasses import dataclass
from random import Random

from tests.chaos.traps import FREEZE, KILL, Traps

_COMMITS = ["claim"] * 3 + ["result"] * 3 + ["turn commit"] * 2
_COMMITS += ["open", "turn begin", "ask", "confirm", "external result", "events", "close"]
_POINTS = [f"{when} {commit}" for commit in _COMMITS for when in ("before", "during", "after")]
_POINTS += ["effect"] * 10 + ["repeatable effect", "mid-stream"] * 4
_PATIENCE = 3.0
_ARMING_SECONDS = 60


@dataclass
class Kill:
    victim: str
    at: float
    in_flight: list
    """The ledger's notes of the model requests and tool entries that it landed on."""
    in_commit: bool = False
    has_heir: bool = False
    """Whether another worker was up."""


class Faults:
    def __init__(self, settings, ledger, workers, server, postgres):
        self.kills = []
        self.outages = []
        """From when to when the server or the database was down, or a worker frozen."""
        self.counts = Counter()
        self._settings, self._random = settings, Random(settings.seed)
        self._ledger, self._traps = ledger, Traps(ledger)
        self._workers, self._server, self._postgres = workers, server, postgres
        self._frozen = set()

    async def inflict(self, deadline):
        async with asyncio.TaskGroup() as self._thaws:
            # The classic comes first, and is waited for: the effect is done, and its result is not.
            await self._kill_at("effect", patience=deadline - time.monotonic())
            for fault in self._schedule():
                if len(self.kills) >= self._settings.kills or time.monotonic() > deadline:
                    break
                await asyncio.sleep(self._random.uniform(0, 1.2))
                await fault()

    async def unarmed_points(self):
        """Where a trap could never have sprung. A short run gets more time to pass them all."""
        await _within(_ARMING_SECONDS, lambda: not self._traps.unarmed(_POINTS))
        return self._traps.unarmed(_POINTS)

    def _schedule(self):
        """Shuffled rounds. The first has only the rare faults, so that a short run has them."""
        rare = [self._kill_server, self._freeze] + [self._crash_database] * bool(self._postgres)
        kills = [self._kill_at_random_point, self._kill_at_random_point, self._kill_busiest]
        yield from self._random.sample(rare, len(rare))
        while True:
            yield from self._random.sample(round := rare + kills * 5, len(round))

    async def _kill_at_random_point(self):
        await self._kill_at(self._random.choice(_POINTS), _PATIENCE)

    async def _kill_at(self, point, patience):
        if sprung := await self._spring(point, KILL, patience):
            worker, note = sprung
            await worker.exited()
            await self._replace(worker, note.at, point.startswith(("before", "during", "after")))

    async def _kill_busiest(self):
        await _within(_PATIENCE, self._in_flight)
        worker = max(self._workers, key=lambda worker: len(self._in_flight(worker)))
        at = time.time()
        worker.kill()
        await self._replace(worker, at, in_commit=False)

    async def _replace(self, worker, at, in_commit):
        self._frozen.discard(worker.pid)
        has_heir = any(w.is_alive and w.pid not in self._frozen for w in self._workers)
        self.kills.append(Kill("worker", at, self._in_flight(worker), in_commit, has_heir))
        await self._start(worker)

    async def _start(self, worker):
        """A worker cannot start while a frozen one has SQLite locked, so be its supervisor."""
        while self._frozen:
            try:
                await worker.start()
            except AssertionError:
                continue
            return
        await worker.start()

    async def _kill_server(self):
        await _within(_PATIENCE, self._in_flight)
        self.kills.append(Kill("server", at := time.time(), self._in_flight()))
        self._server.kill()
        await asyncio.sleep(self._random.uniform(0, 1))
        await self._server.start()
        self.outages.append((at, time.time()))

    async def _crash_database(self):
        await _within(_PATIENCE, self._in_flight)
        at = time.time()
        await asyncio.to_thread(self._postgres.stop)
        await asyncio.sleep(self._random.uniform(0, 2))
        await asyncio.to_thread(self._postgres.start)
        self.counts["database crashes"] += 1
        self.outages.append((at, time.time()))

    async def _freeze(self):
        # Mostly for longer than the heartbeat timeout, so that it wakes to find its work taken.
        seconds = self._settings.heartbeat_timeout * self._random.uniform(0.8, 1.8)
        point = self._random.choice(_POINTS)
        if sprung := await self._spring(point, FREEZE, _PATIENCE):
            worker = sprung[0]
        else:
            (worker := self._workers[0]).freeze()
        self._frozen.add(worker.pid)
        self.counts["freezes"] += 1
        self._thaws.create_task(self._thaw(worker, worker.pid, seconds))

    async def _thaw(self, worker, pid, seconds):
        at = time.time()
        await _within(seconds, lambda: pid not in self._frozen)
        worker.thaw()
        self._frozen.discard(pid)
        self.outages.append((at, time.time()))

    async def _spring(self, point, action, patience):
        """Set a trap, and return the worker that it caught with its note, if it caught one."""
        earlier = len(self._ledger.find("trapped"))

        def caught():
            return self._ledger.find("trapped")[earlier:]

        self._traps.set(point, action)
        if not await _within(patience, caught) and self._traps.remove(point):
            return None
        [note] = await _within(60, caught)
        return next(worker for worker in self._workers if worker.pid == note.pid), note

    def _in_flight(self, worker=None):
        pids = {one.pid for one in ([worker] if worker else self._workers)}
        notes = [note for note in self._ledger.read() if note.pid in pids]
        left = {note.mark for note in notes if note.kind == "left"}
        return [n for n in notes if n.kind in ("request", "entry") and n.mark not in left]


async def _within(seconds, condition):
    deadline = time.monotonic() + seconds
    while not (value := condition()) and time.monotonic() < deadline:
        await asyncio.sleep(0.05)
    return value
