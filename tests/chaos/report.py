"""The figures of a run."""

from collections import Counter
from dataclasses import dataclass
from statistics import median

from tests.chaos.checks import KINDS


@dataclass
class Report:
    seconds: float
    kills: list
    counts: Counter
    recoveries: list
    breaches: list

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
        if times := self.recoveries:
            rows["recovery"] = (
                f"median {median(times):.1f} s, worst {max(times):.1f} s, of {len(times)} kills "
                "(targets: 8 s and 15 s)"
            )
        lines = [f"{name:<24}{value}" for name, value in rows.items()]
        return "\n".join(lines + [": ".join(breach) for breach in self.breaches[:30]])


def recoveries(kills, outages, sessions):
    """For each worker killed with another up: how long until the last of its steps went on.

    Those that overlap an outage or a freeze are left out. Further kills meanwhile are not.
    """
    times = []
    for kill in kills:
        resumed = [_resumed(step, kill.at, sessions[step.session]) for step in kill.in_flight]
        if not (kill.has_heir and (last := max(filter(None, resumed), default=None))):
            continue
        if not any(start < last and kill.at < end for start, end in outages):
            times.append(last - kill.at)
    return times


def _resumed(step, killed_at, watched):
    for event in (event for one in watched for event in one.steady):
        if (at := event.created_at.timestamp()) > killed_at and _goes_on_with(step, event):
            return at
    return None


def _goes_on_with(step, event):
    if step.kind == "request":
        return event.type in ("MODEL_CALL_START", "REPLY_END")
    asked = [call.id for call in getattr(event, "tool_calls", ())]
    return step.call in (getattr(event, "tool_call_id", None), *asked)
