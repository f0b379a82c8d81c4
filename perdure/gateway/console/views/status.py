"""States and decisions in words. A tone is a class of the style sheet."""

from typing import NamedTuple

from perdure.core.calls import Decision
from perdure.core.messages import ResultState
from perdure.core.session_records import CallAudit, ReplyInfo, SessionInfo


class Badge(NamedTuple):
    label: str
    tone: str


_BADGES = {
    "running": Badge("Running", "busy"),
    "waiting": Badge("Waiting", "warn"),
    "parked": Badge("Waiting", "warn"),
    "asleep": Badge("Asleep", "plain"),
    "awaiting_host": Badge("Host away", "warn"),
    "ended": Badge("Idle", "plain"),
    "completed": Badge("Completed", "good"),
    "success": Badge("Done", "good"),
    "error": Badge("Failed", "bad"),
    "failed": Badge("Failed", "bad"),
    "denied": Badge("Denied", "bad"),
    "rejected": Badge("Rejected", "plain"),
    "interrupted": Badge("Stopped", "plain"),
    "exceed_max_iters": Badge("Out of steps", "warn"),
    "exceed_token_budget": Badge("Out of tokens", "warn"),
    "abandoned": Badge("Abandoned", "warn"),
    "alive": Badge("Alive", "good"),
    "blocked": Badge("Blocked", "bad"),
    "unknown": Badge("Outcome unknown", "warn"),
}


def badge(of: SessionInfo | ReplyInfo | str) -> Badge:
    state = of if isinstance(of, str) else of.finished_reason or of.status
    if isinstance(of, SessionInfo) and state == "waiting":
        state = "awaiting_host" if of.awaits_host else "asleep" if of.wakes_at else state
    return _BADGES.get(state) or Badge(state.capitalize(), "plain")


def last_decision(call: CallAudit) -> Decision | None:
    """What ended a call's latest wait. One from before its outcome became unknown did not."""
    is_withdrawn = call.outcome_unknown and call.result == ResultState.INTERRUPTED
    return call.decisions[-1] if call.decisions and not is_withdrawn else None


def verdict(decision: Decision | None, call: CallAudit | None) -> Badge:
    """None stands for a wait that ended with its reply."""
    if decision is None:
        return Badge("Withdrawn, as its reply ended", "plain")
    by = f" by {decision.by}" if decision.by else ""
    approved = "Approved" if decision.replaced_input is None else "Edited and approved"
    return {
        "approved": Badge(approved + by, "good"),
        "denied": Badge(f"Denied{by}", "bad"),
        "submitted": _result_given(by, call),
        "expired": Badge("Expired with no answer", "warn"),
    }[decision.verdict]


def _result_given(by: str, call: CallAudit | None) -> Badge:
    """Only the call records which result it was, and whether its outcome had been unknown."""
    has_failed = call is not None and call.result == ResultState.ERROR
    if call and call.outcome_unknown:
        what = "Did not happen, checked" if has_failed else "Happened, checked"
    elif call and call.name == "ask_user" and not has_failed:
        what = "Answered"
    else:
        what = "Failure reported" if has_failed else "Result given"
    return Badge(what + by, "bad" if has_failed else "good")
