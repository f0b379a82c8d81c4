"""The life of a tool call. Each transition returns the changed call with its events."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal

from pydantic import Field, field_validator

from perdure.core import events as ev
from perdure.core.base_record import Json, Record, Timestamp
from perdure.core.errors import InputRefused
from perdure.core.holds import CallRef, EarlierCall
from perdure.core.inputs import Answer, Confirmation, ExternalResult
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

    verdict: Literal["approved", "denied", "submitted", "expired", "settled"]
    at: Timestamp
    by: str | None = None
    reason: str | None = None
    replaced_input: str | None = None
    """What the input was before this approval edited it."""
    happened: bool | None = None
    """What the person said of a call whose outcome was unknown, if anything."""
    output: str | None = None
    """The result that the person gave in settling it."""

    @field_validator("by", "reason", "output")
    @classmethod
    def _bounded(cls, text: str | None) -> str | None:
        return text and text[:10_000]


class Claim(Record):
    """Committed before a tool is entered."""

    token: str
    repeatable: bool
    is_postponed: bool = False
    """Whether its run has ended with `Later`, and so was not lost."""
    was_entered: bool = True
    """False once it is known that middleware postponed every run before the tool."""


@dataclass(frozen=True, kw_only=True)
class Wait:
    """What a call is to wait with."""

    answered_by: str = APPROVER
    reason: str | None = None
    input_schema: Json | None = None
    deadline: float | None = None
    held_by: tuple[EarlierCall, ...] = ()
    holders: tuple[CallRef, ...] = ()
    clears: tuple[CallRef, ...] = ()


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
    may_fail_halfway: bool = False
    """Whether an error of its tool leaves open what it did, as the exit code of a command does."""
    was_submitted: bool = False
    answered_by: str = APPROVER
    reason: str | None = None
    """Why it asks, or asked."""
    input_schema: Json | None = None
    """Its tool's, kept until it has finished so that any client can offer to edit it."""
    messages_while_waiting: int = 0
    """How many have come since this wait began. Each has raised its version."""

    input_keys: tuple[str, ...] = ()
    subject: str | None = None
    """What later calls are compared with: the `effect_key` of each input, and what it is about."""
    held_by: tuple[EarlierCall, ...] = ()
    """The first few of the earlier calls that made it ask."""
    holders: tuple[CallRef, ...] = ()
    clears: tuple[CallRef, ...] = ()
    """All of those calls, and the ones in whose place an approval stands."""
    overruled: str | None = None
    """Why it was denied after a person had approved it."""

    cause: str | None = None
    """Why a run of it may have taken effect. A later run that succeeds clears this."""
    in_doubt: bool = False
    """Whether that was its last run, and nobody has settled it."""

    @property
    def was_entered(self) -> bool:
        """Whether its tool has been entered, or may have been."""
        return self.claim is not None and self.claim.was_entered

    @property
    def happened(self) -> bool | None:
        """What a person has last said of its unknown outcome."""
        return self.decisions[-1].happened if self.decisions else None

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
        kept = ("id", "name", "input", "concurrent", "is_pinned", "may_have_effect")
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
    call = call.but(announced=False, is_held=bool(wait.holders), messages_while_waiting=0)
    call = next_version(call, state=CallState.ASKING, suggested_rules=suggested, **vars(wait))
    event = ev.RequireUserConfirm(
        tool_calls=[call.request()], reason=wait.reason, answered_by=wait.answered_by
    )
    return Change(call, [event])


def submit(call: CallRecord, wait: Wait) -> Change:
    call = call.but(is_held=False, messages_while_waiting=0)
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
    private: bool = False,
) -> Change:
    """Give a call its result, which is `kept` and then `notice`.

    Subscribers get `unsent`, the part of the whole output that they have not seen, and `notice`.
    A call that has a `cause` and does not succeed is in doubt from here on.

    Args:
        private: Whether the text may quote an exception.
    """
    call = call.but(cause=None) if state == ResultState.SUCCESS or call.read_only else call
    if in_doubt := call.cause is not None:
        call, metadata = (
            call.but(outcome_unknown=True),
            {**(metadata or {}), "outcome_unknown": True},
        )
    is_unsure = in_doubt or (notice and call.rerun and not call.claim and call.happened is None)
    if is_unsure and MAY_HAVE_RUN not in notice:
        notice = f"{notice} An earlier run of it may or may not have taken effect.".lstrip()
    if notice and (kept or unsent):
        notice = f"\n{notice}"
    output = join_output(kept, notice)
    events = [] if call.announced else [result_start(call)]
    events += deltas(call.id, join_output(unsent, notice), private=private)
    end = ev.ToolResultEnd(tool_call_id=call.id, state=state, outcome_unknown=in_doubt or None)
    events.append(end)
    result = ToolResultBlock(id=call.id, name=call.name, output=output, state=state)
    result = result.but(metadata=metadata or {}, private=private or None)
    preview = clip(text_of(output), 160)
    done = next_version(
        call, state=CallState.FINISHED, announced=True, result=state, output=preview
    )
    done = done.but(deadline=None, wakes_at=None, awaits_host=None, input_schema=None)
    return Change(done.but(in_doubt=in_doubt), events, result, call.is_waiting)


def close(call: CallRecord) -> Change:
    """The reply is ending, and this call has no result."""
    if call.was_entered or call.state == CallState.SUBMITTED:
        call = call.but(cause=call.cause or "it was interrupted")
    if call.read_only and call.cause:
        notice = "The call was interrupted."
    elif call.cause or call.rerun or call.child:
        notice = f"The call was interrupted. {MAY_HAVE_RUN}"
    elif call.wakes_at and not call.claim:
        notice = "The sleep was interrupted."
    else:
        notice = "The call was interrupted before it ran."
    return finish(call, ResultState.INTERRUPTED, notice)


def confirm(call: CallRecord, answer: Confirmation, at: datetime) -> Change:
    verdict = "approved" if answer.confirmed else "denied"
    decision = Decision(verdict=verdict, at=at, by=answer.by, reason=answer.reason)
    if call.in_doubt and (answer.confirmed or answer.happened is not None):
        call = call.but(in_doubt=False, cause=None)
        decision = decision.but(happened=answer.happened)
    if not answer.confirmed:
        why = f": {decision.reason}" if decision.reason else "."
        notice = f"The user denied {call.name}{why}"
        return finish(decided(call, decision), ResultState.DENIED, notice)
    if (edit := answer.raw_input) is not None:
        decision = decision.but(replaced_input=call.input)
        call = call if edit == call.input else call.but(input=edit, unrepaired_input=None)
    call = next_version(decided(call, decision), state=CallState.ALLOWED, outcome_unknown=False)
    return Change(call.but(deadline=None), ends_wait=True)


def give_result(call: CallRecord, answer: ExternalResult, kept: Output, at: datetime) -> Change:
    """For a call in doubt, the result also says whether it happened."""
    happened = answer.state == "success" if call.in_doubt else None
    decision = Decision(verdict="submitted", at=at, by=answer.by, happened=happened)
    call, state = decided(call, decision).but(cause=None), ResultState(answer.state)
    return finish(call, state, kept=kept, unsent=answer.output, metadata=answer.metadata)


def deny(call: CallRecord, reason: str) -> Change:
    """Its permissions forbid it, even if a person has approved it meanwhile."""
    if call.was_approved and not call.was_entered:
        call = call.but(overruled=reason or "The agent's mode or its tool denies it.")
    notice = f"Permission to use {call.name} was denied. {reason}".strip()
    return finish(call, ResultState.DENIED, notice)


def give_way_to_message(call: CallRecord) -> Change:
    notice = (
        f"{call.name} did not start, since the user has just written. Read that first, and make "
        "the call again if it is still wanted."
    )
    return finish(call, ResultState.INTERRUPTED, notice)


def note_message(call: CallRecord) -> CallRecord:
    """A message has come while the call asks. An approval given without seeing it must not fit."""
    return next_version(call, messages_while_waiting=call.messages_while_waiting + 1)


def expire(call: CallRecord, at: datetime) -> Change:
    call = decided(call, Decision(verdict="expired", at=at))
    if call.state == CallState.ASKING:
        notice = f"{call.name} was denied: nobody answered within confirm_timeout."
        return finish(call, ResultState.DENIED, notice)
    cause = "no result came within external_timeout"
    notice = f"{call.name} timed out: {cause}." + ("" if call.read_only else f" {MAY_HAVE_RUN}")
    return finish(call.but(cause=cause), ResultState.ERROR, notice)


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
    if (seen := answer.version) is not None and seen != call.version:
        if not call.version - call.messages_while_waiting <= seen < call.version:
            return "call_changed", "it has been answered since, and now waits for something else"
        if isinstance(answer, Confirmation) and answer.confirmed:
            return "call_changed", "a message has come since, which its approver should read first"
    if isinstance(answer, ExternalResult):
        if call.is_question and answer.state == "success" and _is_blank(answer.output):
            return "invalid_input", "the answer to its question is blank"
        takes_result = call.state == CallState.SUBMITTED or call.outcome_unknown
        return None if takes_result else ("wrong_kind", "it waits for a confirmation, not a result")
    if call.state == CallState.SUBMITTED or not isinstance(answer, Confirmation):
        return "wrong_kind", "it waits for an external result, not a confirmation"
    if answer.confirmed and (answer.rerun or 0) != call.rerun:
        again = f"it may have run already; to run it again, approve with rerun={call.rerun}"
        return "wrong_rerun", again if call.rerun else "it has never run, so leave rerun out"
    return None


def _is_blank(output: Output) -> bool:
    has_data = any(isinstance(block, DataBlock) for block in blocks_of(output))
    return not (has_data or text_of(output).strip())


def result_start(call: CallOutline) -> ev.Event:
    return ev.ToolResultStart(tool_call_id=call.id, tool_call_name=call.name)


def deltas(call_id: str, output: Output, *, private: bool = False) -> list[ev.Event]:
    events: list[ev.Event] = []
    for block in blocks_of(output):
        if isinstance(block, DataBlock):
            source = dict(block.source)
            events.append(ev.ToolResultDataDelta(tool_call_id=call_id, block_id=block.id, **source))
        else:
            for at in range(0, len(block.text), _DELTA_CHARS):
                piece = block.text[at : at + _DELTA_CHARS]
                delta = ev.ToolResultTextDelta(tool_call_id=call_id, delta=piece)
                events.append(delta.but(private=True) if private else delta)
    return events


def next_version(call: CallRecord, **changes: Any) -> CallRecord:
    return call.but(version=call.version + 1, **changes)
