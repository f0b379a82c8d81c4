"""The life of a tool call. Each transition returns the changed call with its events."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any, Literal

from pydantic import Field, field_validator

from perdure.core import events as ev
from perdure.core.base_record import Json, Record, Timestamp
from perdure.core.errors import InputRefused
from perdure.core.inputs import Answer, Confirmation
from perdure.core.messages import (
    CallState,
    DataBlock,
    Output,
    ResultState,
    ToolCallBlock,
    ToolResultBlock,
    blocks_of,
    join_output,
    text_of,
)
from perdure.core.permissions import APPROVER, PermissionRule
from perdure.core.state import CallOutline, SubAgent
from perdure.core.text import clip

MAY_HAVE_RUN = "It may or may not have taken effect. Check before you try it again."
_DELTA_CHARS = 256 * 1024


class Decision(Record):
    """Who answered a call, how and when."""

    verdict: Literal["approved", "denied", "submitted", "expired"]
    at: Timestamp
    by: str | None = None
    reason: str | None = None
    replaced_input: str | None = None
    """What the input was before this approval edited it."""

    @field_validator("by", "reason")
    @classmethod
    def _bounded(cls, text: str | None) -> str | None:
        return text and text[:10_000]


class Claim(Record):
    """Committed before a tool is entered."""

    token: str
    repeatable: bool


@dataclass(frozen=True, kw_only=True)
class Wait:
    """What a call is to wait with."""

    answered_by: str = APPROVER
    reason: str | None = None
    input_schema: Json | None = None
    deadline: float | None = None


class CallRecord(CallOutline):
    """All that is known of a call. Its `input` is whole."""

    unrepaired_input: str | None = None
    """The input as the transcript has it, if `input` is a repaired one."""
    flaw: str | None = None
    suggested_rules: list[PermissionRule] = Field(default_factory=list)
    announced: bool = False
    """Whether `TOOL_RESULT_START` has been sent."""
    claim: Claim | None = None
    decisions: tuple[Decision, ...] = ()
    read_only: bool = False
    was_submitted: bool = False
    answered_by: str = APPROVER
    reason: str | None = None
    """Why it asks, or asked."""
    input_schema: Json | None = None
    """Its tool's, kept until it has finished so that any client can offer to edit it."""

    @property
    def is_edited(self) -> bool:
        return any(decision.replaced_input is not None for decision in self.decisions)

    @property
    def was_approved(self) -> bool:
        return any(decision.verdict == "approved" for decision in self.decisions)

    def outline(self) -> CallOutline:
        # Whoever must answer needs to see more of the input than someone reading the history.
        input = "" if self.result else clip(self.input, 1000 if self.is_waiting else 160)
        fields = {name: getattr(self, name) for name in CallOutline.model_fields}
        return CallOutline(
            **fields | {"input": input, "truncated": bool(input) and input != self.input}
        )

    def as_proposed(self) -> CallOutline:
        """The outline of this call before anything was done about it."""
        kept = ("id", "name", "input", "concurrent", "is_pinned")
        return CallRecord(**{name: getattr(self, name) for name in kept}).outline()

    def block(self) -> ToolCallBlock:
        """The call as the transcript shows it."""
        input = self.input if self.unrepaired_input is None else self.unrepaired_input
        return self.request().but(input=input)

    def request(self) -> ToolCallBlock:
        """The call as it would run, for whoever must approve or execute it."""
        return ToolCallBlock.model_validate(self, from_attributes=True)

    def with_valid_input(self, input: str) -> "CallRecord":
        return self if input == self.input else self.but(input=input, unrepaired_input=self.input)


@dataclass(frozen=True)
class Change:
    """A call's new state, with what must be committed together with it."""

    call: CallRecord
    events: Sequence[ev.Event] = ()
    result: ToolResultBlock | None = None
    ends_wait: bool = False


def ask(call: CallRecord, suggested: list[PermissionRule], wait: Wait) -> Change:
    call = next_version(call, state=CallState.ASKING, suggested_rules=suggested, **vars(wait))
    event = ev.RequireUserConfirm(
        tool_calls=[call.request()], reason=wait.reason, answered_by=wait.answered_by
    )
    return Change(call, [event])


def submit(call: CallRecord, wait: Wait) -> Change:
    call = next_version(
        call, state=CallState.SUBMITTED, announced=True, was_submitted=True, **vars(wait)
    )
    event = ev.RequireExternalExecution(tool_calls=[call.request()], answered_by=wait.answered_by)
    return Change(call, [result_start(call), event])


def start(call: CallRecord, claim: Claim) -> Change:
    call = next_version(call, state=CallState.ALLOWED, announced=True, claim=claim)
    return Change(call, [result_start(call)])


def delegate(call: CallRecord, child: SubAgent) -> Change:
    call = next_version(call, state=CallState.ALLOWED, announced=True, child=child)
    value = {"tool_call_id": call.id, "agent": child.agent, "session": child.id}
    return Change(call, [result_start(call), ev.Custom(name="subagent", value=value)])


def finish(
    call: CallRecord,
    state: ResultState,
    notice: str = "",
    *,
    kept: Output = "",
    unsent: Output = "",
    metadata: Json | None = None,
) -> Change:
    """Give a call its result, which is `kept` and then `notice`.

    Subscribers get `unsent`, the part of the whole output that they have not seen, and `notice`.
    """
    if notice and call.rerun and not call.claim and MAY_HAVE_RUN not in notice:
        notice += " An earlier run of it may or may not have taken effect."
    if notice and (kept or unsent):
        notice = f"\n{notice}"
    output = join_output(kept, notice)
    events = [] if call.announced else [result_start(call)]
    events += deltas(call.id, join_output(unsent, notice))
    events.append(ev.ToolResultEnd(tool_call_id=call.id, state=state))
    result = ToolResultBlock(
        id=call.id, name=call.name, output=output, state=state, metadata=metadata or {}
    )
    preview = clip(text_of(output), 160)
    done = next_version(
        call, state=CallState.FINISHED, announced=True, result=state, output=preview
    )
    done = done.but(deadline=None, wakes_at=None, awaits_host=None, input_schema=None)
    return Change(done, events, result, call.is_waiting)


def mark_outcome_unknown(
    call: CallRecord, why: str, wait: Wait | None, kept: Output = ""
) -> Change:
    """The tool was entered, and nobody knows how it ended. With `wait`, a person is asked."""
    call = call.but(outcome_unknown=True)
    if wait:
        wait = replace(wait, reason=f"Its outcome is unknown: {why}. It may already have happened.")
        return ask(call.but(claim=None, announced=False, rerun=call.rerun + 1), [], wait)
    notice = f"The outcome of {call.name} is unknown: {why}. {MAY_HAVE_RUN}"
    return finish(call, ResultState.ERROR, notice, kept=kept, metadata={"outcome_unknown": True})


def close(call: CallRecord) -> Change:
    """The reply is ending, and this call has no result."""
    if call.claim or call.rerun or call.child or call.state == CallState.SUBMITTED:
        notice = f"The call was interrupted. {MAY_HAVE_RUN}"
    elif call.wakes_at:
        notice = "The sleep was interrupted."
    else:
        notice = "The call was interrupted before it ran."
    return finish(call, ResultState.INTERRUPTED, notice)


def confirm(call: CallRecord, answer: Confirmation, at: datetime) -> Change:
    verdict = "approved" if answer.confirmed else "denied"
    decision = Decision(verdict=verdict, at=at, by=answer.by, reason=answer.reason)
    if not answer.confirmed:
        why = f": {decision.reason}" if decision.reason else "."
        notice = f"The user denied {call.name}{why}"
        return finish(decided(call, decision), ResultState.DENIED, notice)
    if (edit := answer.raw_input) is not None:
        decision = decision.but(replaced_input=call.input)
        call = call if edit == call.input else call.but(input=edit, unrepaired_input=None)
    call = next_version(decided(call, decision), state=CallState.ALLOWED, outcome_unknown=False)
    return Change(call.but(deadline=None), ends_wait=True)


def expire(call: CallRecord, at: datetime) -> Change:
    call = decided(call, Decision(verdict="expired", at=at))
    if call.state == CallState.ASKING:
        notice = f"{call.name} was denied: nobody answered within confirm_timeout."
        return finish(call, ResultState.DENIED, notice)
    notice = f"{call.name} timed out: no result came within external_timeout. {MAY_HAVE_RUN}"
    return finish(call, ResultState.ERROR, notice)


def decided(call: CallRecord, decision: Decision) -> CallRecord:
    return call.but(decisions=(*call.decisions, decision))


def remembered_rules(call: CallRecord, answer: Confirmation) -> list[PermissionRule]:
    if not answer.confirmed:
        return []
    return [*(answer.rules or ()), *(call.suggested_rules if answer.remember else ())]


def check_answers(
    reply_id: str, calls: Mapping[str, CallRecord], answers: Sequence[Answer], sent_at: datetime
) -> None:
    """Refuse all of `answers` unless each one fits a different waiting call."""
    seen: set[str] = set()
    for answer in answers:
        if answer.reply_id not in (None, reply_id):
            misfit = "wrong_reply", f"the answer is for reply {clip(str(answer.reply_id), 100)!r}"
        elif answer.call_id in seen:
            misfit = "invalid_input", "it is answered twice in one list"
        elif found := _misfit(calls.get(answer.call_id), answer, sent_at):
            misfit = found
        else:
            seen.add(answer.call_id)
            continue
        raise InputRefused(
            f"Cannot answer call {clip(answer.call_id, 100)!r} of reply {clip(reply_id, 100)!r}: "
            f"{misfit[1]}. See the pending calls for what is waiting.",
            code=misfit[0],
        )


def why_not_waiting(call: CallRecord | None) -> str:
    """The code for refusing an answer to a call that does not wait."""
    if call is None:
        return "no_such_call"
    if not call.decisions:
        return "not_waiting"
    return "expired" if call.decisions[-1].verdict == "expired" else "already_answered"


def _misfit(call: CallRecord | None, answer: Answer, sent_at: datetime) -> tuple[str, str] | None:
    """A code and a cause."""
    if call is None:
        return why_not_waiting(call), "there is no such call"
    if not call.is_waiting:
        result = f" ({call.result})" if call.result else ""
        return why_not_waiting(call), f"it is not waiting, but {call.state}{result}"
    if call.deadline is not None and sent_at.timestamp() > call.deadline:
        return "expired", "its deadline has passed"
    if answer.version not in (None, call.version):
        return "call_changed", "it has been answered since, and now waits for something else"
    if not isinstance(answer, Confirmation):
        takes_result = call.state == CallState.SUBMITTED or call.outcome_unknown
        return None if takes_result else ("wrong_kind", "it waits for a confirmation, not a result")
    if call.state == CallState.SUBMITTED:
        return "wrong_kind", "it waits for an external result, not a confirmation"
    if answer.confirmed and (answer.rerun or 0) != call.rerun:
        again = f"it may have run already; to run it again, approve with rerun={call.rerun}"
        return "wrong_rerun", again if call.rerun else "it has never run, so leave rerun out"
    return None


def result_start(call: CallOutline) -> ev.Event:
    return ev.ToolResultStart(tool_call_id=call.id, tool_call_name=call.name)


def deltas(call_id: str, output: Output) -> list[ev.Event]:
    events: list[ev.Event] = []
    for block in blocks_of(output):
        if isinstance(block, DataBlock):
            source = dict(block.source)
            events.append(ev.ToolResultDataDelta(tool_call_id=call_id, block_id=block.id, **source))
        else:
            for at in range(0, len(block.text), _DELTA_CHARS):
                piece = block.text[at : at + _DELTA_CHARS]
                events.append(ev.ToolResultTextDelta(tool_call_id=call_id, delta=piece))
    return events


def next_version(call: CallRecord, **changes: Any) -> CallRecord:
    return call.but(version=call.version + 1, **changes)
