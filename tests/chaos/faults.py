"""Killing and freezing things, at the moments when it hurts most."""

import asyncio
import math
import time
from collections import Counter
from dataclasses import dataclass
from random import Random

from tests.chaos.traps import FREEZE, KILL, Traps

_COMMITS = ["claim"] * 3 + ["result"] * 3 + ["turn commit"] * 2
_COMMITS += ["open", "turn begin", "ask", "confirm", "external result", "events", "close"]
_POINTS = [f"{when} {commit}" for commit in _COMMITS for when in ("before", "during", "after")]
_POINTS += ["effect"] * 10 + ["repeatable effect", "mid-stream"] * 4
_PATIENCE = 1.0
_KILLS_PER_ROUND = 50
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
    pid: int | None = None


@dataclass
class Freeze:
    pid: int
    at: float
    in_flight: list
    is_long: bool
    """Whether it outlasts the worker's lease, so that others must take its work over."""
    until: float = math.inf


class Faults:
    def __init__(self, settings, ledger, workers, server, postgres):
        self.kills = []
        self.freezes = []
        self.outages = []
        """From when to when the server or the database was down."""
        self.counts = Counter()
        self._settings, self._random = settings, Random(settings.seed)
        self._ledger, self._traps = ledger, Traps(ledger)
        self._workers, self._server, self._postgres = workers, server, postgres
        self._frozen = set()
        self._running, self._notes_read = {}, 0

    async def inflict(self, deadline):
        async with asyncio.TaskGroup() as self._thaws:
            # The classic comes first, and is waited for: the effect is done, and its result is not.
            await self._kill_at("effect", patience=deadline - time.monotonic())
            for fault in self._schedule():
                if len(self.kills) >= self._settings.kills or time.monotonic() > deadline:
                    break
                await asyncio.sleep(self._random.uniform(0, 0.4))
                await fault()

    def lost_workers(self):
        """The pid of each, and from when to when it was dead or frozen."""
        dead = [(kill.pid, kill.at, math.inf) for kill in self.kills]
        return dead + [(freeze.pid, freeze.at, freeze.until) for freeze in self.freezes]

    async def unarmed_points(self):
        """Where a trap could never have sprung. A short run gets more time to pass them all."""
        await _within(_ARMING_SECONDS, lambda: not self._traps.unarmed(_POINTS))
        return self._traps.unarmed(_POINTS)

    def _schedule(self):
        """Rounds of kills, each with the rare faults. Those come first, so a short run has them."""
        outages = [self._kill_server]
        if self._postgres:
            outages += [self._crash_database, self._restart_database]
        kills = [self._kill_at_random_point, self._kill_at_random_point, self._kill_busiest]
        yield from self._random.sample(rare := [*outages, self._freeze], len(rare))
        while True:
            # A freeze has half a round without outages, in which its recovery can be timed.
            yield from self._random.choices(kills, k=_KILLS_PER_ROUND // 2)
            rest = outages + self._random.choices(kills, k=_KILLS_PER_ROUND // 2)
            yield from self._random.sample(rest, len(rest))
            yield self._freeze

    async def _kill_at_random_point(self):
        if not await self._kill_at(self._random.choice(_POINTS), _PATIENCE):
            await self._kill_busiest()

    async def _kill_at(self, point, patience):
        if sprung := await self._spring(point, KILL, patience):
            worker, note = sprung
            await worker.exited()
            await self._replace(worker, note.at, point.startswith(("before", "during", "after")))
        return bool(sprung)

    async def _kill_busiest(self):
        await _within(_PATIENCE, self._in_flight)
        worker = max(
            self._awake() or self._workers, key=lambda worker: len(self._in_flight(worker))
        )
        at = time.time()
        worker.kill()
        await self._replace(worker, at, in_commit=False)

    async def _replace(self, worker, at, in_commit):
        self._frozen.discard(worker.pid)
        has_heir = any(w.is_alive and w.pid not in self._frozen for w in self._workers)
        self.kills.append(
            Kill("worker", at, self._in_flight(worker), in_commit, has_heir, worker.pid)
        )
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
        await self._stop_database("immediate", "database crashes")

    async def _restart_database(self):
        await self._stop_database("fast", "database restarts")

    async def _stop_database(self, mode, name):
        await _within(_PATIENCE, self._in_flight)
        at = time.time()
        await asyncio.to_thread(self._postgres.stop, mode=mode)
        await asyncio.sleep(self._random.uniform(0, 2))
        await asyncio.to_thread(self._postgres.start)
        self.counts[name] += 1
        self.outages.append((at, time.time()))

    async def _freeze(self):
        """Two in three are long, and outside any commit, whose locks nobody could take over."""
        is_long = len(self.freezes) % 3 < 2
        seconds = self._settings.freeze_seconds * (1 if is_long else self._random.uniform(0.1, 0.6))
        points = ["effect", "mid-stream"] if is_long else _POINTS
        if sprung := await self._spring(self._random.choice(points), FREEZE, 3 * _PATIENCE):
            worker, at = sprung[0], sprung[1].at
        else:
            worker, at = (self._awake() or self._workers)[0], time.time()
            worker.freeze()
        self._frozen.add(worker.pid)
        self.counts["freezes"] += 1
        self.freezes.append(freeze := Freeze(worker.pid, at, self._in_flight(worker), is_long))
        self._thaws.create_task(self._thaw(worker, freeze, seconds))

    async def _thaw(self, worker, freeze, seconds):
        await _within(seconds, lambda: freeze.pid not in self._frozen)
        freeze.until = time.time()
        if worker.pid == freeze.pid:
            worker.thaw()
        self._frozen.discard(freeze.pid)
        # Another of its threads may have been in a commit. On SQLite, that stops every worker.
        commits = self._ledger.find("commit")
        if seconds > 5 and not any(freeze.at + 2 < note.at < freeze.until for note in commits):
            self.counts["freezes that held the store's lock"] += 1
            self.outages.append((freeze.at, freeze.until))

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

    def _awake(self):
        return [worker for worker in self._workers if worker.pid not in self._frozen]

    def _in_flight(self, worker=None):
        pids = {one.pid for one in ([worker] if worker else self._workers)}
        notes = self._ledger.read()
        for note in notes[self._notes_read :]:
            if note.kind in ("request", "entry"):
                self._running[note.mark] = note
            elif note.kind == "left":
                self._running.pop(note.mark, None)
        self._notes_read = len(notes)
        return [note for note in self._running.values() if note.pid in pids]


async def _within(seconds, condition):
    deadline = time.monotonic() + seconds
    while not (value := condition()) and time.monotonic() < deadline:
        await asyncio.sleep(0.02)
    return value
