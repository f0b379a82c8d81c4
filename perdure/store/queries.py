"""What clients read."""

from collections.abc import Collection, Iterable
from datetime import UTC, datetime
from typing import Any, Literal

from sqlalchemy import func, select

from perdure.contracts.public import PendingCall, Status
from perdure.core.calls import CallRecord
from perdure.core.messages import Msg, ToolCallBlock
from perdure.core.session_records import CallAudit, Context, SessionInfo
from perdure.core.state import SubAgent
from perdure.core.status import ReplyStatus, finished_turns, reply_status
from perdure.store import judge_signals, message_queue
from perdure.store.documents import Entry
from perdure.store.lifecycle import result_of
from perdure.store.schema import calls, decode, replies, sessions
from perdure.store.transaction import StoredReply, Transaction
from perdure.store.turns import read_entries

_IS_WAITING = calls.c.waiting_since.is_not(None)
_SESSIONS = select(sessions.c.id, sessions.c.reply_id, sessions.c.updated_at)
_AS_A_SESSIONS: dict[ReplyStatus, Literal["running", "waiting", "ended"]] = {
    "running": "running",
    "parked": "waiting",
    "ended": "ended",
}

find_reply, latest_reply = Transaction.find_reply, Transaction.latest_reply


def locate(tx: Transaction, session: str, reply_id: str) -> tuple[StoredReply | None, bool]:
    """A reply if it has opened, and otherwise whether it is queued."""
    reply = tx.find_reply(reply_id)
    return reply, reply is None and message_queue.is_queued(tx, session, reply_id)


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
    state = tx.session_state(session)
    return Context(summary=state.summary, messages=_messages(tx, session, state.context_after))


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


def count_waiting(tx: Transaction) -> tuple[int, float | None]:
    """How many calls wait for an answer, and since when the oldest has."""
    these = select(func.count(), func.min(calls.c.waiting_since)).where(_IS_WAITING)
    count, since = tx.execute(these).one()
    return count, since


def sub_agents_of(tx: Transaction, reply_id: str) -> dict[str, bool]:
    """The sessions of the sub-agents of a reply's latest turn, and whether each has opened."""
    reply = tx.find_reply(reply_id)
    children = [call.child.id for call in (reply.calls() if reply else ()) if call.child]
    return {id: tx.find_reply(id) is not None for id in children}


def status(tx: Transaction, reply_id: str) -> Status | None:
    if (reply := tx.find_reply(reply_id)) is None:
        return None
    progress, result = reply.progress, result_of(tx, reply_id)
    return Status(
        reply_id=reply_id,
        status=_status(tx, reply),
        cur_iter=finished_turns(progress.turns, reply.calls(), answered=progress.answered),
        pending=[] if result else pending(tx, reply.session),
        refusals=progress.refusals,
        finished_reason=result and result.finished_reason,
        offset=reply.last_offset,
    )


def status_and_unjudged(
    tx: Transaction, reply_id: str, answer_ids: Collection[str]
) -> tuple[Status | None, set[str]]:
    """Read together, so that the status reflects every answer that is not returned."""
    unjudged = {id for id in answer_ids if not judge_signals.find_outcome(tx, reply_id, id)}
    return status(tx, reply_id), unjudged


def find_session(tx: Transaction, session: str) -> SessionInfo | None:
    return next(iter(_describe(tx, tx.execute(_SESSIONS.where(sessions.c.id == session)))), None)


def list_sessions(tx: Transaction, limit: int, offset: int) -> list[SessionInfo]:
    roots = _SESSIONS.where(sessions.c.root.is_(None))
    # `root` is null in every row, but Postgres reads the index in order only if it is named.
    newest_first = sessions.c.root.desc(), sessions.c.updated_at.desc(), sessions.c.id
    page = roots.order_by(*newest_first).limit(limit).offset(offset)
    return _describe(tx, tx.execute(page))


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


def _describe(tx: Transaction, found: Iterable[Any]) -> list[SessionInfo]:
    rows = list(found)
    stored = tx.replies(row.reply_id for row in rows)
    return [
        SessionInfo(
            id=row.id,
            agent=reply.agent,
            reply_id=reply.id,
            status=_AS_A_SESSIONS[_status(tx, reply)],
            finished_reason=(result := result_of(tx, reply.id)) and result.finished_reason,
            updated_at=datetime.fromtimestamp(row.updated_at, UTC),
        )
        for row in rows
        if (reply := stored.get(row.reply_id))
    ]


def _status(tx: Transaction, reply: StoredReply) -> ReplyStatus:
    def child_is_parked(call_id: str, child: SubAgent) -> bool:
        return (its := tx.find_reply(child.id)) is not None and _status(tx, its) == "parked"

    has_ended = reply.ended_at is not None
    latest = [] if has_ended else reply.calls()
    return reply_status(
        latest, child_is_parked, is_stopping=reply.progress.stopping, has_ended=has_ended
    )


def _messages(tx: Transaction, session: str, after: int) -> list[Msg]:
    """Messages from an entry on, with what only the replies' own rows know."""
    messages = group((entry for _, entry in read_entries(tx, session, after)), [])
    ids = select(replies.c.id).where(replies.c.session_id == session)
    stored = tx.replies(set(tx.execute(ids).scalars()) & {message.id for message in messages})
    return [_complete(m, stored[m.id]) if _is_own(m, stored) else m for m in messages]


def _is_own(message: Msg, stored: dict[str, StoredReply]) -> bool:
    return message.role == "assistant" and message.id in stored


def _complete(message: Msg, reply: StoredReply) -> Msg:
    if reply.ended_at is not None:
        finished_at = datetime.fromtimestamp(reply.ended_at, UTC)
        return message.but(usage=reply.progress.usage, finished_at=finished_at)
    live = {call.id: call.block() for call in reply.calls()}
    content = [
        live[block.id].but(extras=block.extras)
        if isinstance(block, ToolCallBlock) and block.id in live
        else block
        for block in message.content
    ]
    return message.but(usage=reply.progress.usage, content=content)
