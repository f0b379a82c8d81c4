"""Whether an answer fits a waiting call, and what it makes of that call."""

from collections.abc import Mapping, Sequence
from datetime import datetime

from perdure.core.calls import (
    MAY_HAVE_RUN,
    CallRecord,
    Change,
    Decision,
    decided,
    finish,
    next_version,
)
from perdure.core.errors import InputRefused
from perdure.core.inputs import Answer, Confirmation, ExternalResult
from perdure.core.messages import CallState, DataBlock, Output, ResultState, blocks_of, text_of
from perdure.core.safety.permissions import PermissionRule
from perdure.core.text import clip
from perdure.core.waits import Wait, WaitKind

# Only a worker knows how much of a result its agent's model may see.
_UNCUT_RESULT_BYTES = 100_000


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
    call = decided(call, decision).but(holders=call.hold.holders if call.hold else ())
    allowed = next_version(call, state=CallState.ALLOWED, outcome_unknown=False, wait=None)
    return Change(allowed, ends_wait=True)


def remembered_rules(call: CallRecord, answer: Confirmation) -> list[PermissionRule]:
    if not answer.confirmed:
        return []
    return [*(answer.rules or ()), *(call.suggested_rules if answer.remember else ())]


def take_result(call: CallRecord, answer: ExternalResult, at: datetime) -> Change:
    """From here on every other answer is refused. For a call in doubt, this one settles it."""
    assert call.wait is not None
    happened = answer.state == "success" if call.in_doubt else None
    wait = call.wait.but(taken_answer=answer.answer_id, until=None)
    call = decided(call, Decision(verdict="submitted", at=at, by=answer.by, happened=happened))
    return Change(next_version(call, wait=wait, in_doubt=False, cause=None), ends_wait=True)


def cut_roughly(answer: ExternalResult) -> str:
    """What the model sees of a result that no worker has cut to its agent's limit."""
    return clip(text_of(answer.output), _UNCUT_RESULT_BYTES)


def give_result(call: CallRecord, answer: ExternalResult, kept: Output) -> Change:
    """Finish a call with the result that it has taken, of which the model sees `kept`."""
    state = ResultState(answer.state)
    return finish(call, state, kept=kept, unsent=answer.output, metadata=answer.metadata)


def note_message(call: CallRecord) -> CallRecord:
    """A message has come while the call asks. An approval given without seeing it must not fit."""
    assert call.wait is not None
    return next_version(call, wait=call.wait.but(messages=call.wait.messages + 1))


def expire(call: CallRecord, at: datetime) -> Change:
    call = decided(call, Decision(verdict="expired", at=at))
    if call.state == CallState.ASKING:
        notice = f"{call.name} was denied: nobody answered within confirm_timeout."
        return finish(call, ResultState.DENIED, notice)
    cause = "no result came within external_timeout"
    notice = f"{call.name} timed out: {cause}." + ("" if call.read_only else f" {MAY_HAVE_RUN}")
    return finish(call.but(cause=cause), ResultState.ERROR, notice)


def check_answers(
    reply_id: str, calls: Mapping[str, CallRecord], answers: Sequence[Answer], sent_at: datetime
) -> None:
    """Refuse all of `answers` unless each one fits a different waiting call."""
    seen: set[str] = set()
    for answer in answers:
        call = calls.get(answer.call_id)
        misfit: tuple[str, str] | None = None
        if answer.reply_id not in (None, reply_id):
            misfit = "wrong_reply", f"the answer is for reply {clip(str(answer.reply_id), 100)!r}"
        elif answer.call_id in seen:
            misfit = "invalid_input", "it is answered twice in one list"
        elif call and call.wait and call.is_open:
            misfit = _misfit(call, call.wait, answer, sent_at)
        elif not (call and call.taken_answer and call.taken_answer == answer.answer_id):
            misfit = why_not_waiting(call)
        if misfit:
            raise InputRefused(
                f"Cannot answer call {clip(answer.call_id, 100)!r} of reply "
                f"{clip(reply_id, 100)!r}: {misfit[1]}. See the pending calls for what is waiting.",
                code=misfit[0],
            )
        seen.add(answer.call_id)


def why_not_waiting(call: CallRecord | None) -> tuple[str, str]:
    """The code and the cause for refusing an answer to a call that does not wait."""
    if call is None:
        return "no_such_call", "there is no such call"
    state = f"it is not waiting, but {call.state}" + (f" ({call.result})" if call.result else "")
    if not call.decisions:
        return "not_waiting", state
    if (last := call.decisions[-1]).verdict == "expired":
        return "expired", state
    stands = f"it has been {last.verdict}" + (f" by {clip(last.by, 100)}" if last.by else "")
    return "already_answered", stands if call.taken_answer else f"{stands}, so {state}"


def _misfit(
    call: CallRecord, wait: Wait, answer: Answer, sent_at: datetime
) -> tuple[str, str] | None:
    """A code and a cause."""
    if wait.until is not None and sent_at.timestamp() > wait.until:
        return "expired", "its deadline has passed"
    if (seen := answer.version) is not None and seen != call.version:
        if not call.version - wait.messages <= seen < call.version:
            return "call_changed", "it has been answered since, and now waits for something else"
        if isinstance(answer, Confirmation) and answer.confirmed:
            return "call_changed", "a message has come since, which its approver should read first"
    if isinstance(answer, ExternalResult):
        if (
            wait.kind is WaitKind.QUESTION
            and answer.state == "success"
            and _is_blank(answer.output)
        ):
            return "invalid_input", "the answer to its question is blank"
        takes_result = wait.kind is not WaitKind.APPROVAL or call.outcome_unknown
        return None if takes_result else ("wrong_kind", "it waits for a confirmation, not a result")
    if wait.kind is not WaitKind.APPROVAL or not isinstance(answer, Confirmation):
        return "wrong_kind", "it waits for an external result, not a confirmation"
    if answer.confirmed and (answer.rerun or 0) != call.rerun:
        again = f"it may have run already; to run it again, approve with rerun={call.rerun}"
        return "wrong_rerun", again if call.rerun else "it has never run, so leave rerun out"
    return None


def _is_blank(output: Output) -> bool:
    has_data = any(isinstance(block, DataBlock) for block in blocks_of(output))
    return not (has_data or text_of(output).strip())
