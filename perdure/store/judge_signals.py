"""Judging signals. Each gets one outcome, however often it is delivered."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from datetime import datetime

from sqlalchemy import insert, select, update

from perdure.contracts.internal import RefreshRequest, StoreUpdate
from perdure.contracts.public import REFUSALS_KEPT
from perdure.core import calls as life
from perdure.core import suspensions
from perdure.core.base_record import Record, new_id, now
from perdure.core.calls import CallRecord, Decision
from perdure.core.errors import InputRefused
from perdure.core.events import ExternalExecutionResult, InputRefusedEvent, UserConfirmResult
from perdure.core.inputs import Answer, Confirmation, ExternalResult
from perdure.core.messages import Output, ToolCallBlock, ToolResultBlock
from perdure.core.model_turn import is_usable_id
from perdure.core.permissions import EVERY_ROLE, LimitedRule, PermissionRule
from perdure.core.text import clip
from perdure.store import checkpoints, doubts, effects, message_queue, workers
from perdure.store.documents import Entry
from perdure.store.message_queue import Submission
from perdure.store.schema import calls, decode, encode, entries, replies, sessions, signal_outcomes
from perdure.store.transaction import StoredReply, Transaction
from perdure.store.wakeups import Wakeup


class SignalOutcome(Record):
    refusal: str | None = None
    call_ids: tuple[str, ...] = ()
    interrupt: bool = False
    is_queued: bool = False


def find_outcome(tx: Transaction, reply_id: str, key: str) -> SignalOutcome | None:
    this = select(signal_outcomes.c.body).where(
        signal_outcomes.c.reply_id == reply_id, signal_outcomes.c.key == key
    )
    body = tx.execute(this).scalar()
    return SignalOutcome.model_validate(decode(body)) if body else None


def look_up(tx: Transaction, reply_id: str, key: str) -> tuple[StoredReply, SignalOutcome | None]:
    return tx.reply(reply_id), find_outcome(tx, reply_id, key)


def find_calls(
    tx: Transaction, root: StoredReply, call_ids: Iterable[str]
) -> dict[str, tuple[StoredReply, CallRecord]]:
    """Calls of a reply or its sub-agents, each with the reply that made it."""
    these = select(calls.c.id, calls.c.reply_id).where(
        calls.c.root_session == root.session,
        calls.c.id.in_([id for id in call_ids if is_usable_id(id)]),
        calls.c.root_reply == root.id,
    )
    owners = dict(tx.execute(these).all())
    stored = tx.replies(owners.values())
    return {id: (stored[owner], stored[owner].call(id)) for id, owner in owners.items()}


def check(
    tx: Transaction, reply_id: str, answers: Sequence[Answer], sent_at: datetime
) -> dict[str, tuple[StoredReply, CallRecord]]:
    """The calls that `answers` are for. Raises `InputRefused` unless all of them fit."""
    root = tx.reply(reply_id)
    if root.progress.ancestors:
        raise InputRefused(
            f"Reply {reply_id!r} is a sub-agent's. Answer on session {root.root_session!r}.",
            code="sub_agent",
        )
    if root.ended_at is not None:
        raise has_ended(tx, reply_id, answers)
    found = find_calls(tx, root, (answer.call_id for answer in answers))
    life.check_answers(reply_id, {id: call for id, (_, call) in found.items()}, answers, sent_at)
    if rules := [rule for a in answers if isinstance(a, Confirmation) for rule in a.rules or ()]:
        _check_rules(rules, workers.tool_names(tx))
    return found


def _check_rules(rules: Sequence[PermissionRule], tools: Collection[str]) -> None:
    """A misspelt deny rule would let its tool run. Only workers know what tools there are."""
    for rule in rules if tools else ():
        if rule.behavior != "allow" and "*" not in rule.tool_name and rule.tool_name not in tools:
            raise InputRefused(
                f"The {rule.behavior} rule for {clip(rule.tool_name, 100)!r} names no tool of any "
                "worker. Correct it. For a tool that only some replies have, end its name with *."
            )


def has_ended(tx: Transaction, reply_id: str, answers: Sequence[Answer]) -> InputRefused:
    """The refusal of answers for a reply that has ended, with the code that fits the first."""
    root, call_id = tx.find_reply(reply_id), answers[0].call_id
    found = find_calls(tx, root, [call_id]).get(call_id) if root else None
    return InputRefused(
        f"Reply {reply_id!r} has ended, so none of its calls is waiting.",
        code=life.why_not_waiting(found[1] if found else None),
    )


def check_before_sending(tx: Transaction, reply_id: str, answers: Sequence[Answer]) -> int:
    """Like `check`, for the sender. Returns the offset after which the outcome will show."""
    if (reply := tx.find_reply(reply_id)) is None:
        raise InputRefused(
            f"The store has no calls of reply {reply_id!r}. It has not begun yet, or "
            "PERDURE_STORE is not the worker's, or the store has lost it.",
            code="no_such_call",
        )
    check(tx, reply_id, answers, now())
    return reply.last_offset


def confirm(
    tx: Transaction, reply_id: str, key: str, answers: Sequence[Confirmation], sent_at: datetime
) -> tuple[SignalOutcome, Sequence[Wakeup]]:
    root = tx.reply(reply_id)
    if outcome := find_outcome(tx, reply_id, key):
        return outcome, []
    found = check(tx, reply_id, answers, sent_at)
    # The roles and the version were only for judging the answer.
    shown = [answer.but(roles=None, version=None) for answer in answers]
    root.emit(UserConfirmResult(confirm_results=shown, answer_id=answers[0].answer_id))
    for answer in answers:
        reply, call = found[answer.call_id]
        if rules := life.remembered_rules(call, answer):
            _remember(tx, root.session, rules, answer.roles)
        reply.apply(change := life.confirm(call, answer, sent_at))
        if change.call.input != call.input:
            _replace_input(tx, reply.session, change.call)
    # A settlement moves other waiting calls on, so it comes once all of these have their answers.
    woken = [w for a in answers for w in _settle_by(tx, *found[a.call_id], a, sent_at)]
    return record(tx, reply_id, key, SignalOutcome(call_ids=tuple(found))), woken


def _settle_by(
    tx: Transaction, reply: StoredReply, asked: CallRecord, answer: Confirmation, at: datetime
) -> list[Wakeup]:
    """End the doubts and the holds that an answer speaks for."""
    if not answer.confirmed and answer.happened is None:
        return []
    if asked.in_doubt:
        return doubts.after_settling(tx, reply, reply.call(asked.id), is_news=not answer.confirmed)
    settlement = Decision(verdict="settled", at=at, by=answer.by, happened=answer.happened)
    woken = doubts.settle_holders(tx, asked, settlement, answer.roles)
    if answer.confirmed:
        effects.clear(tx, reply.root_session, asked.clears)
    return woken


def give_results(
    tx: Transaction,
    reply_id: str,
    key: str,
    answers: Sequence[ExternalResult],
    sent_at: datetime,
    truncated: Mapping[str, Output],
) -> tuple[SignalOutcome, Sequence[Wakeup]]:
    root = tx.reply(reply_id)
    if outcome := find_outcome(tx, reply_id, key):
        return outcome, []
    found = check(tx, reply_id, answers, sent_at)
    changes = [
        life.give_result(found[a.call_id][1], a, truncated[a.call_id], sent_at) for a in answers
    ]
    results: list[ToolResultBlock] = [change.result for change in changes if change.result]
    root.emit(ExternalExecutionResult(execution_results=results, answer_id=answers[0].answer_id))
    woken = []
    for change in changes:
        reply, asked = found[change.call.id]
        reply.apply(change)
        if asked.in_doubt:
            woken += doubts.after_settling(tx, reply, change.call, is_news=False)
    return record(tx, reply_id, key, SignalOutcome(call_ids=tuple(found))), woken


def refuse(
    tx: Transaction, reply_id: str, key: str, reason: str, code: str, answer_id: str | None
) -> SignalOutcome:
    reply = tx.reply(reply_id)
    if outcome := find_outcome(tx, reply_id, key):
        return outcome
    reply.emit(InputRefusedEvent(reason=reason, code=code, answer_id=answer_id))
    reply.progress.refusals = [*reply.progress.refusals, reason][-REFUSALS_KEPT:]
    return record(tx, reply_id, key, SignalOutcome(refusal=reason))


def submit_message(
    tx: Transaction, reply_id: str, key: str, submission: Submission
) -> tuple[SignalOutcome, Sequence[Wakeup]]:
    placement = message_queue.submit(tx, submission, running=reply_id)
    outcome = SignalOutcome(
        interrupt=placement.interrupts == reply_id, is_queued=placement.is_queued
    )
    return find_outcome(tx, reply_id, key) or record(tx, reply_id, key, outcome), placement.wakeups


def update_after(tx: Transaction, reply_id: str, outcome: SignalOutcome) -> StoreUpdate:
    root = tx.reply(reply_id)
    found = find_calls(tx, root, outcome.call_ids).values()
    return StoreUpdate(
        refusal=outcome.refusal,
        calls=tuple(call.outline() for _, call in found),
        received=root.progress.received,
        interrupt=outcome.interrupt,
        wake=tuple(sorted({reply.session for reply, _ in found if reply is not root})),
    )


def refresh(tx: Transaction, request: RefreshRequest) -> StoreUpdate:
    """Expire or wake the overdue calls that are unchanged, and return all that have moved on."""
    reply = tx.unended_reply(request.reply_id)
    moved = []
    for id, version in request.versions.items():
        call = reply.call(id)
        if id in request.overdue and call.version == version:
            at = now()
            change = (
                suspensions.wake(call, at.timestamp()) if call.wakes_at else life.expire(call, at)
            )
            reply.apply(change)
            call = change.call
        if call.version > version:
            moved.append(call.outline())
    # A reset may come between storing an answer and waking the sub-agent that it is for. That
    # sub-agent would stay parked for good, so the new run wakes every one that has had an answer.
    wake = _answered_sub_agents(tx, reply.session) if request.after_reset else []
    return StoreUpdate(calls=tuple(moved), wake=tuple(wake))


def _answered_sub_agents(tx: Transaction, session: str) -> list[str]:
    """The sessions of the open sub-agents, at any depth, whose latest turn has had an answer."""
    below = (
        select(replies.c.id)
        .join_from(sessions, replies, replies.c.id == sessions.c.reply_id)
        .where(sessions.c.root == session, replies.c.ended_at.is_(None))
    )
    stored = tx.replies(tx.execute(below).scalars()).values()
    return [one.session for one in stored if any(call.decisions for call in one.calls())]


def record(tx: Transaction, reply_id: str, key: str, outcome: SignalOutcome) -> SignalOutcome:
    tx.execute(
        insert(signal_outcomes), {"reply_id": reply_id, "key": key, "body": encode(outcome.dump())}
    )
    return outcome


def _remember(
    tx: Transaction, session: str, rules: Sequence[PermissionRule], roles: Sequence[str] | None
) -> None:
    state = tx.session_state(session)
    checkpoints.save(tx, session, state)
    if roles is None or EVERY_ROLE in roles:
        state = state.but(rules=list(dict.fromkeys([*state.rules, *rules])))
    else:
        limited = [LimitedRule(rule=rule, roles=tuple(roles)) for rule in rules]
        state = state.but(limited_rules=list(dict.fromkeys([*state.limited_rules, *limited])))
    tx.save_session_state(session, state)


def _replace_input(tx: Transaction, session: str, call: CallRecord) -> None:
    state = tx.session_state(session)
    this = select(entries.c.id, entries.c.body).where(
        entries.c.session_id == session,
        entries.c.id > state.context_after,
        entries.c.call_id == call.id,
    )
    id, body = tx.execute(this).one()
    entry = Entry.model_validate(decode(body))
    block = entry.block
    assert isinstance(block, ToolCallBlock)
    proposed = block.input if entry.proposed_input is None else entry.proposed_input
    edited = entry.but(block=block.but(input=call.input), proposed_input=proposed)
    tx.execute(update(entries).where(entries.c.id == id).values(body=encode(edited.dump())))
    tx.save_session_state(session, state.but(epoch=new_id()))
