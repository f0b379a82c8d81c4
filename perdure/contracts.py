"""Names and payloads on the wire. Histories hold these, so they only ever gain optional fields."""

from datetime import timedelta
from enum import StrEnum
from typing import Any, Literal

from pydantic import Field

from perdure.core.answers import Input
from perdure.core.messages import CallState
from perdure.core.record import Json, Record
from perdure.core.results import Ending, FinishedReason, Result
from perdure.core.state import Call, Cause, ReplyState, Settings
from perdure.core.status import ReplyStatus
from perdure.core.text import clip

# What any Temporal client may use.

REPLY_WORKFLOW = "Reply"
STATUS_QUERY = "status"
AGENT_ATTRIBUTE = "PerdureAgent"
STATUS_ATTRIBUTE = "PerdureStatus"
RESULT_TEXT_BYTES = 64 * 1024
REFUSALS_KEPT = 5
OnBusy = Literal["refuse", "steer", "queue", "interrupt"]


class Signal(StrEnum):
    CONFIRM = "confirm"
    EXTERNAL_RESULT = "external_result"
    INTERRUPT = "interrupt"
    MESSAGE = "message"
    # Between Perdure's own workflows:
    REPORT = "perdure.report"
    WAKE = "perdure.wake"


class Parent(Record):
    reply_id: str
    call_id: str


class Start(Input):
    """The input of the `Reply` workflow."""

    agent: str
    input: Any = None
    reply_id: str | None = None
    metadata: Json | None = None
    store: str | None = None
    """The id of the sender's store, which must be the worker's."""
    parcel: str | None = None
    """Where in the store `input` and `metadata` are. This `input` is then only a preview."""
    parent: Parent | None = None


class Message(Input):
    """The payload of the signal `message`."""

    input: Any
    id: str | None = None
    on_busy: Literal["steer", "queue", "interrupt"] = "steer"
    reply_id: str | None = None
    answer_id: str | None = None
    agent: str | None = None
    metadata: Json | None = None
    parcel: str | None = None


class PendingCall(Record):
    """A call that waits for a confirmation (`asking`) or an external result (`submitted`)."""

    id: str
    name: str
    input: str
    state: CallState
    session: str
    reply_id: str
    truncated: bool = False
    outcome_unknown: bool = False
    rerun: int = 0
    deadline: float | None = None
    """In seconds since the epoch."""

    @classmethod
    def of(cls, call: Call, session: str, reply_id: str) -> "PendingCall":
        return cls.model_validate(dict(call) | {"session": session, "reply_id": reply_id})


class Status(Record):
    """The answer to the query `status`. It compares equal to its own `status` string."""

    reply_id: str
    status: ReplyStatus
    cur_iter: int = 0
    pending: list[PendingCall] = Field(default_factory=list)
    refusals: list[str] = Field(default_factory=list)
    finished_reason: FinishedReason | None = None
    offset: int | None = None
    """That of the latest event. Only the store knows it, so the query leaves it out."""

    def __eq__(self, other: object) -> bool:
        return self.status == other if isinstance(other, str) else super().__eq__(other)


def bounded(result: Result, encoded_output: str) -> Json:
    """A result as the workflow returns it."""
    text = clip(result.text, RESULT_TEXT_BYTES)
    output_fits = clip(encoded_output, RESULT_TEXT_BYTES) == encoded_output
    shown = result.but(text=text, output=result.output if output_fits else None)
    return shown.dump() | {"truncated": text != result.text or not output_fits}


# Between the workflows and the activities.

QUEUE_WORKFLOW = "PerdureQueue"
# A workflow task that a dead worker held is lost for this long. A task that runs local activities
# sees signals only when it is renewed, at 80% of this, hence the shorter one for local execution.
TASK_TIMEOUTS = {False: timedelta(seconds=5), True: timedelta(seconds=3)}
MODEL_FAILURE = "ModelError"


class Activity(StrEnum):
    OPEN = "perdure.open"
    REASON = "perdure.reason"
    COMPRESS = "perdure.compress"
    ACT = "perdure.act"
    DELIVER = "perdure.deliver"
    REFRESH = "perdure.refresh"
    STOP = "perdure.stop"
    CLOSE = "perdure.close"
    START_QUEUED = "perdure.start_queued"


# The rest are bookkeeping.
WORK = (Activity.REASON, Activity.COMPRESS, Activity.ACT)


class OpenRequest(Record):
    start: Any = None
    run_id: str
    """That of the first run, which continuing as new and resetting leave unchanged."""


class Opened(Record):
    reply_id: str
    settings: Settings = Settings()
    error: str | None = None
    """Set if the loop must go straight to the close, which returns any result already stored."""
    error_type: str | None = None
    agent: str
    asked: str = ""
    searchable: bool = False
    parent_call: str | None = None


class Carried(Record):
    """What a run hands to the next when it continues as new. No signal is unread by then."""

    opened: Opened
    state: ReplyState
    refusals: list[str] = Field(default_factory=list)
    signals: int = 0


class ReasonRequest(Record):
    reply_id: str
    turn: int
    attempt: int = 1
    on_fallback: bool = False
    compressed: bool = False
    is_last_attempt: bool = False


class CompressRequest(Record):
    reply_id: str
    turn: int
    cause: Cause
    on_fallback: bool = False
    is_last_attempt: bool = False


class ActRequest(Record):
    reply_id: str
    call_id: str
    tool: str
    input: str = ""
    """A preview, for people who read the history."""
    version: int = 0
    child_closed: bool = False


class Letter(Record):
    """A signal as it arrived, unread."""

    signal: Signal
    number: int
    received_at: float
    maybe_late: bool = False
    """Whether a deadline had passed by then, so that it matters when the signal was sent."""
    payload: Any = None
    problem: str | None = None
    """Why the workflow could not even pass the payload on."""


class DeliverRequest(Record):
    reply_id: str
    letter: Letter


class RefreshRequest(Record):
    """Fetch the calls that have moved on from `versions`, after expiring the `overdue` ones."""

    reply_id: str
    versions: dict[str, int] = Field(default_factory=dict)
    overdue: tuple[str, ...] = ()
    after_reset: bool = False


class News(Record):
    """What the store made of a letter or a refresh."""

    refusal: str | None = None
    calls: tuple[Call, ...] = ()
    received: int = 0
    interrupt: bool = False
    wake: tuple[str, ...] = ()
    """The sub-agents whose calls were answered."""


class CloseRequest(Record):
    reply_id: str
    agent: str
    ending: Ending
    unless_steered: bool = False
    """Leave the reply open if a steering message has come that the workflow has not heard of."""


class Steered(Record):
    """What the close returns in place of a result, if it has left the reply open."""

    received: int


class QueueRequest(Record):
    session: str
    store: str
