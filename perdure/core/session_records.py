"""What a client reads about sessions and the agents that serve them."""

from typing import Literal

from perdure.core.base_record import Record, Timestamp
from perdure.core.calls import Decision
from perdure.core.messages import CallState, Msg, ResultState
from perdure.core.results import FinishedReason


class Context(Record):
    """What the model still sees of a session."""

    summary: str | None = None
    messages: list[Msg]


class SessionInfo(Record):
    id: str
    agent: str
    reply_id: str
    """The open or latest reply."""
    status: Literal["running", "waiting", "ended"]
    """That reply's, where `waiting` stands for `parked`."""
    finished_reason: FinishedReason | None = None
    updated_at: Timestamp


class CallAudit(Record):
    """Who decided what about a call, and how it came out."""

    id: str
    name: str
    input: str
    reply_id: str
    state: CallState
    result: ResultState | None = None
    outcome_unknown: bool = False
    decisions: tuple[Decision, ...] = ()
    late_result: str | None = None
    """What the tool returned after the call had been given up on."""


class AgentInfo(Record):
    name: str
    execution: Literal["activities", "local"]


class WorkerInfo(Record):
    id: str
    identity: str
    """What Temporal knows it by, which by default is `PID@HOST`."""
    started_at: Timestamp
    agents: dict[str, list[str]]
    """Those that it serves, each with the names of its tools."""
    is_blocked: bool = False
    """Whether its event loop has not run for `heartbeat_timeout`."""
