"""Making a worker die, freeze or wait at a chosen point, such as `after claim` or `effect pay`.

A trap is a file that is named after its point and holds its action. A point may end with a call id
or a turn's number, and without one it means any.

A trap at a point that no worker passes would never spring, and a run would then pass without
testing it. So the points follow Perdure's functions as objects, which makes a rename fail as this
module is imported, and a worker notes each point as armed when it first passes it.
"""

import asyncio
import inspect
import os
import signal
import time
from contextlib import suppress

from temporalio import activity

from perdure.activities import open_and_close, take_steps
from perdure.core import calls
from perdure.runtime import step_ownership
from perdure.runtime.step import end_and_take_next, take
from perdure.store import Store, outbox
from perdure.store.feeds import event_writer
from perdure.store.replies import judge_signals, lifecycle, tool_calls, turns
from perdure.store.search import indexing
from perdure.store.workers.worker_locks import AdvisoryLocks, FileLocks
from perdure.workflows import loop

# These spring once, in whichever worker comes first.
KILL, FREEZE = "SIGKILL", "SIGSTOP"
# These last until the trap is removed. Holding stops a task, and blocking its whole event loop.
HOLD, BLOCK = "hold", "block"

_CHANGES = {"asking": "ask", "allowed": "claim", "submitted": "hand out", "finished": "result"}


def _naming(transaction, name_of):
    """Give `name_of` those arguments of a transaction that have the names of its own parameters."""
    signature, wanted = inspect.signature(transaction), inspect.signature(name_of).parameters
    if missing := wanted.keys() - signature.parameters.keys():
        raise TypeError(
            f"{transaction.__qualname__} has no parameter {min(missing)!r}, which its trap reads. "
            "Rename it in tests/chaos/traps.py too."
        )

    def name(*arguments, **keywords):
        given = signature.bind(None, *arguments, **keywords).arguments
        return name_of(*(given[parameter] for parameter in wanted))

    return name


def _taking(kind, detail=""):
    return ("turn begin", detail) if kind == "turn" else ("take", "")


def _point_of(work, *arguments, **keywords):
    if work is end_and_take_next:
        _, _, work, *arguments = arguments
    name_of = _COMMITS.get(work)
    return name_of(*arguments, **keywords) if name_of else (work.__name__, "")


# Each transaction's point and detail. One that is not here goes by the name of its function.
_COMMITS = {
    transaction: _naming(transaction, name_of)
    for transaction, name_of in {
        open_and_close._open: lambda: ("open", ""),
        lifecycle.close: lambda: ("close", ""),
        take: lambda step: _taking(*step.id.name.split(":", 1)),
        turns.commit: lambda turn: ("turn commit", turn),
        turns.commit_compression: lambda: ("compression", ""),
        tool_calls.advance: lambda change: (_CHANGES[change.call.state], change.call.id),
        judge_signals.confirm: lambda answers: ("confirm", answers[0].call_id),
        judge_signals.give_results: lambda answers: ("external result", answers[0].call_id),
        event_writer._write_batches: lambda: ("events", ""),
        **dict.fromkeys([outbox.take, outbox.postpone, outbox.finish], lambda: ("outbox", "")),
        **dict.fromkeys(
            [indexing._write, indexing._purge_one, indexing._mark_backlog], lambda: ("index", "")
        ),
    }.items()
}


class Traps:
    def __init__(self, ledger):
        self._ledger = ledger
        self._folder = ledger.folder / "traps"
        self._folder.mkdir(exist_ok=True)
        self._armed = set()

    def set(self, point, action):
        (draft := self._folder / ".new").write_text(action)
        draft.replace(self._folder / point)

    def remove(self, point):
        """Says whether the trap was still there."""
        with suppress(FileNotFoundError):
            (self._folder / point).unlink()
            return True
        return False

    def unarmed(self, points):
        """Those of the points that no worker has passed yet."""
        return sorted(set(points) - {note.point for note in self._ledger.find("armed")})

    async def reach(self, point, detail=""):
        while trap := self._spring(point, detail):
            while self._action(trap) == BLOCK:
                time.sleep(0.02)
            while self._action(trap) == HOLD:
                await asyncio.sleep(0.02)

    def reach_on_thread(self, point, detail=""):
        while trap := self._spring(point, detail):
            while self._action(trap) in (HOLD, BLOCK):
                time.sleep(0.02)

    def _spring(self, point, detail):
        """Act on a trap at this point, and return its name if there is waiting to do."""
        if point not in self._armed:
            self._armed.add(point)
            self._ledger.note("armed", point=point)
        for trap in (f"{point} {detail}", point):
            action = self._action(trap)
            if action in (HOLD, BLOCK):
                self._ledger.note("trapped", point=trap, action=action)
                return trap
            if action and self.remove(trap):
                self._ledger.note("trapped", point=trap, action=action)
                signal.raise_signal(signal.Signals[action])
        return None

    def _action(self, trap):
        with suppress(FileNotFoundError):
            return (self._folder / trap).read_text()
        return None


def trap_commits(traps, ledger):
    """Give each write to the store the points `before`, `during` (with its locks) and `after`."""

    def note_take(step):
        ledger.note("take", session=activity.info().workflow_id, step=list(vars(step).values()))

    def trapped(write):
        async def run(store, work, *arguments, **keywords):
            name, detail = _point_of(work, *arguments, **keywords)

            def transact(tx):
                result = work(tx, *arguments, **keywords)
                traps.reach_on_thread(f"during {name}", detail)
                return result

            await traps.reach(f"before {name}", detail)
            if name == "claim":
                ledger.note("claim", session=activity.info().workflow_id, call=detail)
            if work is take:
                note_take(arguments[0].id)
            result = await write(store, transact)
            if work is end_and_take_next and (taken := result[1]):
                note_take(taken.attempt.step)
            if name != "events":
                ledger.note("commit", name=f"{name} {detail}".strip())
            await traps.reach(f"after {name}", detail)
            return result

        return run

    Store.write, Store.write_durably = trapped(Store.write), trapped(Store.write_durably)


def sabotage():
    """Break what the environment says to, in this process alone."""
    if os.environ.get("CHAOS_SHORT_RUNS"):  # so that faults also meet runs that continue as new
        loop._STEPS_PER_SECOND_OF_TIMEOUT = 6
    if os.environ.get("CHAOS_NO_SLOW_STEPS"):  # so that a busy machine makes the same commits
        take_steps._SECONDS = take_steps._SLOW_STEP = step_ownership._NEXT_KEPT_SECONDS = 60
    if os.environ.get("CHAOS_WITHOUT_CLAIM"):
        start = calls.start
        calls.start = lambda call, claim: start(call, None)
    if os.environ.get("CHAOS_LOCKS_SEEM_FREE"):
        for locks in (AdvisoryLocks, FileLocks):
            locks.free_among = lambda self, connection, worker_ids: set(worker_ids)
