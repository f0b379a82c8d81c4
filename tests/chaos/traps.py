"""Making a worker die, freeze or wait at a chosen point, such as `after claim` or `effect pay`.

A trap is a file that is named after its point and holds its action. A point may end with a call id
or a turn's number, and without one it means any.
"""

import asyncio
import os
import signal
import time
from contextlib import suppress

from perdure.core import calls
from perdure.store import Store

# These spring once, in whichever worker comes first.
KILL, FREEZE = "SIGKILL", "SIGSTOP"
# These last until the trap is removed. Holding stops a task, and blocking its whole event loop.
HOLD, BLOCK = "hold", "block"

_COMMITS = {
    "open_reply": "open",
    "begin": "turn begin",
    "commit": "turn commit",
    "commit_compression": "compression",
    "submit": "external result",
    "_write_batches": "events",
}
_CHANGES = {"asking": "ask", "allowed": "claim", "submitted": "hand out", "finished": "result"}


class Traps:
    def __init__(self, ledger):
        self._ledger = ledger
        self._folder = ledger.folder / "traps"
        self._folder.mkdir(exist_ok=True)

    def set(self, point, action):
        (draft := self._folder / ".new").write_text(action)
        draft.replace(self._folder / point)

    def remove(self, point):
        """Says whether the trap was still there."""
        with suppress(FileNotFoundError):
            (self._folder / point).unlink()
            return True
        return False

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

    def trapped(write):
        async def run(store, work, *arguments):
            name, detail = _name_of(work, arguments)

            def transact(tx):
                result = work(tx, *arguments)
                traps.reach_on_thread(f"during {name}", detail)
                return result

            await traps.reach(f"before {name}", detail)
            result = await write(store, transact)
            if name != "events":
                ledger.note("commit", name=f"{name} {detail}".strip())
            await traps.reach(f"after {name}", detail)
            return result

        return run

    Store.write, Store.write_durably = trapped(Store.write), trapped(Store.write_durably)


def _name_of(work, arguments):
    match name := work.__name__:
        case "advance":
            call = arguments[1].call
            return _CHANGES[call.state], call.id
        case "begin" | "commit":
            return _COMMITS[name], arguments[1]
        case "confirm" | "submit":
            return _COMMITS.get(name, name), arguments[2][0].call_id
    return _COMMITS.get(name, name), ""


def sabotage():
    """Break what the environment says to, in this process alone."""
    if os.environ.get("CHAOS_WITHOUT_CLAIM"):
        start = calls.start
        calls.start = lambda call, claim: start(call, None)
