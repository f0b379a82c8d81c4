"""Judging answers. Each signal gets one verdict, however often it is delivered."""

from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime

from sqlalchemy import insert, select, update

from perdure.contracts import REFUSALS_KEPT, News, RefreshRequest
from perdure.core import calls as life
from perdure.core.answers import Answer, Confirmation, ExternalResult
from perdure.core.calls import CallRecord, Decision
from perdure.core.errors import InputRefused
from perdure.core.events import ExternalExecutionResult, InputRefusedEvent, UserConfirmResult
from perdure.core.messages import Output, ResultState, ToolCallBlock, ToolResultBlock
from perdure.core.record import Record, new_id, now
from perdure.core.turn import is_usable_id
from perdure.store import inbox
from perdure.store.inbox import Submission
from perdure.store.records import Entry
from perdure.store.schema import calls, decode, encode, entries, replies, sessions, verdicts
from perdure.store.transaction import Ledger, Transaction


class Verdict(Record):
    refusal: str | None = None
    call_ids: tuple[str, ...] = ()
    interrupt: bool = False
    is_queued: bool = False


def find_verdict(tx: Transaction, reply_id: str, key: str) -> Verdict | None:
    this = select(verdicts.c.body).where(verdicts.c.reply_id == reply_id, verdicts.c.key == key)
    body = tx.execute(this).scalar()
    return Verdict.model_validate(decode(body)) if body else None


def look_up(tx: Transaction, reply_id: str, key: str) -> tuple[Ledger, Verdict | None]:
    return tx.ledger(reply_id), find_verdict(tx, reply_id, key)


def find_calls(
    tx: Transaction, root: Ledger, call_ids: Iterable[str]
) -> dict[str, tuple[Ledger, CallRecord]]:
    """Calls of a reply or its sub-agents, each with the reply that made it."""
    these = select(calls.c.id, calls.c.reply_id).where(
        calls.c.root_session == root.session,
        calls.c.id.in_([id for id in call_ids if is_usable_id(id)]),
        calls.c.root_reply == root.id,
    )
    owners = dict(tx.execute(these).all())
    ledgers = tx.ledgers(owners.values())
    return {id: (ledgers[owner], ledgers[owner].call(id)) for id, owner in owners.items()}


def check(
    tx: Transaction, reply_id: str, answers: Sequence[Answer], sent_at: datetime
) -> dict[str, tuple[Ledger, CallRecord]]:
    """The calls that `answers` are for. Raises `InputRefused` unless all of them fit."""
    root = tx.ledger(reply_id)
    if root.books.ancestors:
        raise InputRefused(
            f"Reply {reply_id!r} is a sub-agent's. Answer on session {root.root_session!r}."
        )
    if root.ended_at is not None:
        raise InputRefused(f"Reply {reply_id!r} has ended, so none of its calls is waiting.")
    found = find_calls(tx, root, (answer.call_id for answer in answers))
    life.check_answers(reply_id, {id: call for id, (_, call) in found.items()}, answers, sent_at)
    return found


def check_before_sending(tx: Transaction, reply_id: str, answers: Sequence[Answer]) -> int:
    """Like `check`, for the sender. Returns the offset after which the verdict will show."""
    if (ledger := tx.find_ledger(reply_id)) is None:
        raise InputRefused(
            f"The store has no calls of reply {reply_id!r}. It has not begun yet, or "
            "PERDURE_STORE is not the worker's, or the store has lost it."
        )
    check(tx, reply_id, answers, now())
    return ledger.last_offset


def confirm(
    tx: Transaction, reply_id: str, key: str, answers: Sequence[Confirmation], sent_at: datetime
) -> Verdict:
    root = tx.ledger(reply_id)
    if verdict := find_verdict(tx, reply_id, key):
        return verdict
    found = check(tx, reply_id, answers, sent_at)
    root.emit(UserConfirmResult(confirm_results=list(answers), answer_id=answers[0].answer_id))
    for answer in answers:
        ledger, call = found[answer.call_id]
        if rules := life.remembered_rules(call, answer):
            memory = tx.memory(root.session)
            new = [rule for rule in rules if rule not in memory.rules]
            tx.remember(root.session, memory.but(rules=memory.rules + new))
        ledger.apply(change := life.confirm(call, answer, sent_at))
        if change.call.input != call.input:
            _replace_input(tx, ledger.session, change.call)
    return record(tx, reply_id, key, Verdict(call_ids=tuple(found)))


def give_results(
    tx: Transaction,
    reply_id: str,
    key: str,
    answers: Sequence[ExternalResult],
    sent_at: datetime,
    truncated: Mapping[str, Output],
) -> Verdict:
    root = tx.ledger(reply_id)
    if verdict := find_verdict(tx, reply_id, key):
        return verdict
    found = check(tx, reply_id, answers, sent_at)
    changes = [
        life.finish(
            life.decided(found[a.call_id][1], Decision(verdict="submitted", at=sent_at, by=a.by)),
            ResultState(a.state),
            kept=truncated[a.call_id],
            unsent=a.output,
            metadata=a.metadata,
        )
        for a in answers
    ]
    results: list[ToolResultBlock] = [change.result for change in changes if change.result]
    root.emit(ExternalExecutionResult(execution_results=results, answer_id=answers[0].answer_id))
    for change in changes:
        found[change.call.id][0].apply(change)
    return record(tx, reply_id, key, Verdict(call_ids=tuple(found)))


def refuse(tx: Transaction, reply_id: str, key: str, reason: str, answer_id: str | None) -> Verdict:
    ledger = tx.ledger(reply_id)
    if verdict := find_verdict(tx, reply_id, key):
        return verdict
    ledger.emit(InputRefusedEvent(reason=reason, answer_id=answer_id))
    ledger.books.refusals = [*ledger.books.refusals, reason][-REFUSALS_KEPT:]
    return record(tx, reply_id, key, Verdict(refusal=reason))


def submit_message(tx: Transaction, reply_id: str, key: str, submission: Submission) -> Verdict:
    placement = inbox.submit(tx, submission, running=reply_id)
    verdict = Verdict(interrupt=placement.interrupts == reply_id, is_queued=placement.is_queued)
    return find_verdict(tx, reply_id, key) or record(tx, reply_id, key, verdict)


def news_of(tx: Transaction, reply_id: str, verdict: Verdict) -> News:
    root = tx.ledger(reply_id)
    found = find_calls(tx, root, verdict.call_ids).values()
    return News(
        refusal=verdict.refusal,
        calls=tuple(call.outline() for _, call in found),
        received=root.books.received,
        interrupt=verdict.interrupt,
        wake=tuple(sorted({ledger.session for ledger, _ in found if ledger is not root})),
    )


def refresh(tx: Transaction, request: RefreshRequest) -> News:
    """Expire the overdue calls that are still waiting, and return all that have moved on."""
    ledger = tx.open_ledger(request.reply_id)
    moved = []
    for id, version in request.versions.items():
        call = ledger.call(id)
        if id in request.overdue and call.version == version:
            ledger.apply(change := life.expire(call, now()))
            call = change.call
        if call.version > version:
            moved.append(call.outline())
    # A reset may come between storing an answer and waking the sub-agent that it is for. That
    # sub-agent would stay parked for good, so the new run wakes every one that has had an answer.
    wake = _answered_sub_agents(tx, ledger.session) if request.after_reset else []
    return News(calls=tuple(moved), wake=tuple(wake))


def _answered_sub_agents(tx: Transaction, session: str) -> list[str]:
    """The sessions of the open sub-agents, at any depth, whose latest turn has had an answer."""
    below = (
        select(replies.c.id)
        .join_from(sessions, replies, replies.c.id == sessions.c.reply_id)
        .where(sessions.c.root == session, replies.c.ended_at.is_(None))
    )
    ledgers = tx.ledgers(tx.execute(below).scalars()).values()
    return [one.session for one in ledgers if any(call.decisions for call in one.calls())]


def record(tx: Transaction, reply_id: str, key: str, verdict: Verdict) -> Verdict:
    tx.execute(insert(verdicts), {"reply_id": reply_id, "key": key, "body": encode(verdict.dump())})
    return verdict


def _replace_input(tx: Transaction, session: str, call: CallRecord) -> None:
    memory = tx.memory(session)
    this = select(entries.c.id, entries.c.body).where(
        entries.c.session_id == session,
        entries.c.id > memory.context_after,
        entries.c.call_id == call.id,
    )
    id, body = tx.execute(this).one()
    entry = Entry.model_validate(decode(body))
    block = entry.block
    assert isinstance(block, ToolCallBlock)
    proposed = block.input if entry.proposed_input is None else entry.proposed_input
    edited = entry.but(block=block.but(input=call.input), proposed_input=proposed)
    tx.execute(update(entries).where(entries.c.id == id).values(body=encode(edited.dump())))
    tx.remember(session, memory.but(epoch=new_id()))
