"""What clients read."""

from collections.abc import Iterable
from datetime import UTC, datetime
from typing import Literal

from sqlalchemy import bindparam, exists, select

from perdure.contracts import PendingCall, Status
from perdure.core.calls import CallRecord, Decision
from perdure.core.loop import is_parked
from perdure.core.messages import CallState, Msg, ResultState, ToolCallBlock
from perdure.core.record import Record, Timestamp
from perdure.core.results import FinishedReason
from perdure.store.lifecycle import result_of
from perdure.store.records import Entry
from perdure.store.schema import calls, decode, replies, sessions
from perdure.store.transaction import Ledger, Transaction
from perdure.store.turns import read_entries

_LATEST = select(sessions.c.reply_id).where(sessions.c.id == bindparam("session"))
_IS_WAITING = calls.c.waiting_since.is_not(None)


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


def find_reply(tx: Transaction, reply_id: str) -> Ledger | None:
    return tx.ledgers([reply_id]).get(reply_id)


def latest_reply(tx: Transaction, session: str) -> Ledger | None:
    reply_id = tx.execute(_LATEST, {"session": session}).scalar()
    return None if reply_id is None else tx.ledger(reply_id)


def history(tx: Transaction, session: str) -> list[Msg]:
    messages: list[Msg] = []
    by_reply: dict[str, Msg] = {}
    for message in _messages(tx, session, after=0):
        # A steering message splits a reply in the context, but a reply is one message.
        if message.role != "assistant" or message.usage is None:
            messages.append(message)
        elif message.id in by_reply:
            by_reply[message.id].content.extend(message.content)
        else:
            messages.append(by_reply.setdefault(message.id, message))
    return messages


def context(tx: Transaction, session: str) -> Context:
    if latest_reply(tx, session) is None:
        return Context(messages=[])
    memory = tx.memory(session)
    return Context(summary=memory.summary, messages=_messages(tx, session, memory.context_after))


def group(entries: Iterable[Entry], messages: list[Msg]) -> list[Msg]:
    """Add entries to `messages` in place, and return that."""
    for entry in entries:
        if entry.opens or not messages or messages[-1].id != entry.head.id:
            messages.append(entry.head.but(content=[entry.block]))
        else:
            messages[-1].content.append(entry.block)
    return messages


def pending(tx: Transaction, session: str | None) -> list[PendingCall]:
    waiting = select(calls.c.record, calls.c.root_session, calls.c.root_reply).where(_IS_WAITING)
    if session is not None:
        waiting = waiting.where(calls.c.root_session == session)
    return [
        PendingCall.of(CallRecord.model_validate(decode(record)), root_session, root_reply)
        for record, root_session, root_reply in tx.execute(waiting.order_by(calls.c.waiting_since))
    ]


def status(tx: Transaction, reply_id: str) -> Status | None:
    if (ledger := find_reply(tx, reply_id)) is None:
        return None
    latest = ledger.calls()
    unfinished = any(call.state != CallState.FINISHED for call in latest)
    known = Status(
        reply_id=reply_id,
        status="running",
        cur_iter=ledger.books.turns - (unfinished or ledger.books.answered),
        refusals=ledger.books.refusals,
        offset=ledger.last_offset,
    )
    if result := result_of(tx, reply_id):
        return known.but(status="ended", finished_reason=result.finished_reason)
    if _is_parked(tx, ledger):
        known = known.but(status="parked")
    return known.but(pending=pending(tx, ledger.session))


def list_sessions(tx: Transaction, limit: int, offset: int) -> list[SessionInfo]:
    waits = exists().where(calls.c.root_session == sessions.c.id, _IS_WAITING)
    page = (
        select(sessions.c.id, sessions.c.updated_at, sessions.c.reply_id, replies.c.agent)
        .add_columns(replies.c.ended_at, waits.label("waits"))
        .join_from(sessions, replies, replies.c.id == sessions.c.reply_id)
        .where(sessions.c.root.is_(None))
        .order_by(sessions.c.updated_at.desc(), sessions.c.id)
    )
    return [
        SessionInfo(
            id=row.id,
            agent=row.agent,
            reply_id=row.reply_id,
            status="ended" if row.ended_at else "waiting" if row.waits else "running",
            finished_reason=(result := result_of(tx, row.reply_id)) and result.finished_reason,
            updated_at=datetime.fromtimestamp(row.updated_at, UTC),
        )
        for row in tx.execute(page.limit(limit).offset(offset)).all()
    ]


def audit(tx: Transaction, session: str) -> list[CallAudit]:
    every = (
        select(calls.c.record, calls.c.reply_id, calls.c.late_result)
        .join_from(calls, replies, replies.c.id == calls.c.reply_id)
        .where(calls.c.root_session == session)
        .order_by(replies.c.created_at, calls.c.turn, calls.c.position)
    )
    return [
        CallAudit.model_validate(
            dict(CallRecord.model_validate(decode(record)))
            | {"reply_id": reply_id, "late_result": late and decode(late)}
        )
        for record, reply_id, late in tx.execute(every)
    ]


def _is_parked(tx: Transaction, ledger: Ledger | None) -> bool:
    return ledger is not None and is_parked(
        ledger.calls(), lambda call_id, child: _is_parked(tx, find_reply(tx, child.id))
    )


def _messages(tx: Transaction, session: str, after: int) -> list[Msg]:
    """Messages from an entry on, with what only the replies' own rows know."""
    messages = group((entry for _, entry in read_entries(tx, session, after)), [])
    ids = select(replies.c.id).where(replies.c.session_id == session)
    ledgers = tx.ledgers(set(tx.execute(ids).scalars()) & {message.id for message in messages})
    return [_complete(m, ledgers[m.id]) if _is_own(m, ledgers) else m for m in messages]


def _is_own(message: Msg, ledgers: dict[str, Ledger]) -> bool:
    return message.role == "assistant" and message.id in ledgers


def _complete(message: Msg, ledger: Ledger) -> Msg:
    if ledger.ended_at is not None:
        finished_at = datetime.fromtimestamp(ledger.ended_at, UTC)
        return message.but(usage=ledger.books.usage, finished_at=finished_at)
    live = {call.id: call.block() for call in ledger.calls()}
    content = [
        live[block.id].but(extras=block.extras)
        if isinstance(block, ToolCallBlock) and block.id in live
        else block
        for block in message.content
    ]
    return message.but(usage=ledger.books.usage, content=content)
