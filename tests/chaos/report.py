"""The figures of one run, or of several together."""

from collections import Counter
from dataclasses import dataclass
from statistics import median
from typing import NamedTuple

from tests.chaos.checks import KINDS


class Recovery(NamedTuple):
    fault: str
    execution: str
    seconds: float


@dataclass
class Report:
    seconds: float
    kills: list
    counts: Counter
    recoveries: list
    breaches: list

    def __add__(self, other):
        return Report(**{name: value + getattr(other, name) for name, value in vars(self).items()})

    def count(self, kind):
        return sum(breach.kind == kind for breach in self.breaches)

    def __str__(self):
        victims = Counter(kill.victim for kill in self.kills)
        rows = {
            "seconds": round(self.seconds),
            "kills": f"{len(self.kills)} ({victims['server']} of the server)",
            "  with work in flight": sum(bool(k.in_flight or k.in_commit) for k in self.kills),
            **dict(sorted(self.counts.items())),
            **{kind: self.count(kind) for kind in KINDS},
        }
        for fault, execution in sorted({recovery[:2] for recovery in self.recoveries}):
            times = [r.seconds for r in self.recoveries if r[:2] == (fault, execution)]
            rows[f"recovery, {fault}, {execution}"] = (
                f"median {median(times):.2f} s, worst {max(times):.2f} s, of {len(times)}"
            )
        lines = [f"{name:<38}{value}" for name, value in rows.items()]
        return "\n".join(lines + [": ".join(breach) for breach in self.breaches[:30]])


def recoveries(faults, events, executions):
    """For each worker lost with another up: how long until the last of its steps went on.

    Those that overlap an outage are left out, and so are kills that overlap a freeze. Further kills
    meanwhile are not. `events` and `executions` are by session.
    """
    freezes = [(freeze.at, freeze.until) for freeze in faults.freezes]
    cases = [("SIGKILL", kill, faults.outages + freezes) for kill in faults.kills if kill.has_heir]
    cases += [("freeze", freeze, faults.outages) for freeze in faults.freezes if freeze.is_long]
    for name, fault, disturbances in cases:
        latest = {}
        for step in fault.in_flight:
            if at := _resumed(step, fault.at, events.get(step.session, ())):
                execution = executions[step.session]
                latest[execution] = max(at, latest.get(execution, at))
        for execution, at in latest.items():
            if not any(start < at and fault.at < end for start, end in disturbances):
                yield Recovery(name, execution, at - fault.at)


def _resumed(step, lost_at, events):
    for event in events:
        if (at := event.created_at.timestamp()) > lost_at and _goes_on_with(step, event):
            return at
    return None


def _goes_on_with(step, event):
    if step.kind == "request":
        return event.type in ("MODEL_CALL_START", "REPLY_END")
    asked = [call.id for call in getattr(event, "tool_calls", ())]
    return step.call in (getattr(event, "tool_call_id", None), *asked)
