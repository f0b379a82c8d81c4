"""What may have happened since a restored store was copied, as far as Temporal's histories show."""

import json
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal

from perdure.core.base_record import Json, Record, digest
from perdure.core.calls import CallRecord
from perdure.core.messages import ResultState
from perdure.core.state import CallOutline
from perdure.core.turns.arguments import dump_json
from perdure.core.waits import WaitKind

RESTORED = "the store was restored from a time before it could have ended"
ENDING = (
    "The store has lost what this reply did after a backup was made, so the reply was ended. "
    "Find out what it did, and settle its calls in doubt, before you resume it or ask again."
)
CLOCK_MARGIN = 60.0
"""The store's clock and Temporal's may differ by this many seconds."""
_NOT_LET_THROUGH = (WaitKind.APPROVAL, WaitKind.KEY, WaitKind.PAUSE)


class Repair(Record):
    """One thing that `perdure recover` does, or that it leaves to a person."""

    action: Literal["pause", "end", "fail", "skip", "rebuild", "wake", "close", "delete", "leave"]
    kind: Literal["tools", "reply", "batch", "schedule"]
    id: str
    """The id of what is repaired. For a reply, this is the id of its session."""
    detail: str
    in_doubt: tuple[str, ...] = ()
    """The tool of each call that becomes an unknown outcome."""


@dataclass
class Trail:
    """What the history of one run shows of its reply."""

    session: str
    run_id: str
    first_run_id: str
    started_at: float
    reply_id: str
    start: Json
    is_root: bool
    is_open: bool = True
    has_opened: bool = False
    is_opaque: bool = False
    """Whether it may have taken steps that its history does not show."""
    turns: int = 0
    """At least this many."""
    calls: dict[str, CallOutline] = field(default_factory=dict)
    passed: list[tuple[int, CallOutline]] = field(default_factory=list)
    """The calls of which only a turn and a name are known, since they shared an activity."""

    def follow(self, result: Any) -> None:
        """Take in what an activity has returned, or what an earlier run has handed on."""
        if not isinstance(result, dict):
            return
        self.has_opened = True
        state = result.get("state") if isinstance(result.get("state"), dict) else result
        assert state is not None
        self.turns = max(self.turns, state.get("turns", 0))
        for outline in [result] if {"id", "name"} <= result.keys() else state.get("calls", ()):
            new = CallOutline.model_validate(outline)
            self.calls[new.id] = later_of(self.calls.get(new.id, new), new)
        turn = last = state.get("turns", 0) - 1
        for position, step in reversed(list(enumerate(result.get("steps", ())))):
            turn -= step == "model"
            name, _, outcome = step.rpartition(": ")
            if turn < last and outcome in (ResultState.SUCCESS, ResultState.ERROR):
                id = f"lost_{digest([self.reply_id, turn, position])[:16]}"
                self.passed.append((turn, CallOutline(id=id, name=name, may_have_effect=True)))


def later_of(one: CallOutline, other: CallOutline) -> CallOutline:
    """A finished call's outline has no input, so that is kept from the earlier one."""
    older, newer = sorted((one, other), key=lambda call: call.version)
    return newer if newer.input else newer.but(input=older.input, truncated=older.truncated)


def seen_calls(trails: Iterable[Trail], stored_turns: dict[str, int]) -> dict[str, CallOutline]:
    """The latest that some runs know of each call."""
    seen: dict[str, CallOutline] = {}
    for trail in trails:
        turns = stored_turns.get(trail.reply_id, 0)
        for call in (*trail.calls.values(), *(one for at, one in trail.passed if at >= turns)):
            seen[call.id] = later_of(seen.get(call.id, call), call)
    return seen


def is_ahead(
    trails: Sequence[Trail], stored_turns: dict[str, int], stored: Iterable[CallRecord]
) -> bool:
    """Whether some runs know of a turn, or of a change of a call, that the store lacks."""
    versions = {call.id: call.version for call in stored}
    seen = seen_calls(trails, stored_turns).values()
    return any(call.version > versions.get(call.id, -1) for call in seen) or any(
        trail.turns > stored_turns.get(trail.reply_id, 0) for trail in trails
    )


def may_have_run(stored: CallRecord | None, seen: CallOutline | None, *, is_whole: bool) -> bool:
    """Whether a call that the store lacks, or has no true result of, may have taken effect.

    Args:
        is_whole: Whether `seen` is the last that became of it.
    """
    known = [call for call in (stored, seen) if call]
    if (stored and stored.read_only) or any(call.child or call.task for call in known):
        return False
    if not any(call.may_have_effect or call.is_task for call in known) and not (
        stored and stored.input_keys
    ):
        return False
    if seen is None or seen.outcome_unknown:
        return True
    is_held_back = seen.wait is not None and seen.wait.kind in _NOT_LET_THROUGH
    return seen.result != ResultState.DENIED and not (is_whole and is_held_back)


def as_record(seen: CallOutline, id: str) -> CallRecord:
    """A history has only the start of a long input, and a transcript needs a JSON object."""
    is_usable = False
    with suppress(ValueError):
        is_usable = isinstance(json.loads(seen.input), dict)
    input = seen.input if is_usable else dump_json({"all_that_is_known": seen.input})
    return CallRecord(id=id, name=seen.name, input=input, may_have_effect=True)
