"""Lists of sessions, of their replies and of waiting calls, a page at a time."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

from sqlalchemy import ColumnElement, Select, case, exists, func, select

from perdure.contracts.public import PendingCall
from perdure.core.calls import CallRecord
from perdure.core.permissions import APPROVER
from perdure.core.session_records import Match, ReplyInfo, SessionInfo, SessionStatus
from perdure.core.state import SubAgent
from perdure.core.status import ReplyStatus, reply_status
from perdure.store import matches, usage
from perdure.store.documents import lost
from perdure.store.lifecycle import result_of
from perdure.store.schema import attempts, calls, decode, labels, replies, sessions
from perdure.store.transaction import StoredReply, Transaction

IS_WAITING = calls.c.waiting_since.is_not(None)
# A worker of an earlier release leaves the column empty.
_ROLE = func.coalesce(calls.c.answered_by, APPROVER)
_SESSIONS = select(*(column for column in sessions.c if column is not sessions.c.memory))
_AS_A_SESSIONS: dict[ReplyStatus, SessionStatus] = {
    "running": "running",
    "parked": "waiting",
    "ended": "ended",
}
# Counting this far is enough to tell a rare label from a common one.
_MANY_SESSIONS = 1000


@dataclass(frozen=True, kw_only=True)
class Query:
    """Whatever is not given matches everything."""

    owner: str | None = None
    labels: Mapping[str, str] = field(default_factory=dict)
    agent: str | None = None
    answered_by: Collection[str] | None = None
    any_of: Sequence[Match] | None = None
    limit: int | None = None
    offset: int = 0


def find_session(tx: Transaction, id: str) -> SessionInfo | None:
    row = tx.execute(_SESSIONS.where(sessions.c.id == id)).first()
    if row is None:
        return None
    [info] = _describe(tx, [row])
    if info.root and (root := find_session(tx, info.root)):
        return info.but(owner=root.owner, labels=root.labels)
    return info


def session(tx: Transaction, id: str) -> SessionInfo:
    if (found := find_session(tx, id)) is None:
        raise lost(f"session {id!r}")
    return found


def list_sessions(
    tx: Transaction, query: Query, status: SessionStatus | None = None, hidden: bool | None = None
) -> list[SessionInfo]:
    these = _SESSIONS.where(*_of_session(query), matches.of_session(query.any_of))
    if query.agent is not None:
        these = these.where(sessions.c.agent == query.agent)
    if query.answered_by is not None:
        has_asked = calls.c.answered_by.in_(query.answered_by)
        these = these.where(exists().where(calls.c.root_session == sessions.c.id, has_asked))
    if hidden is not None:
        these = these.where(sessions.c.hidden == hidden)
    if status is not None:
        these = _with_status(tx, these, status)
    these = _newest_first(tx, these, query, status)
    return _describe(tx, tx.execute(these.limit(query.limit).offset(query.offset)))


def pending(tx: Transaction, session: str | None, query: Query | None = None) -> list[PendingCall]:
    query = query or Query()
    these = (
        select(*calls.c["record", "root_session", "root_reply", "waiting_since"])
        .add_columns(replies.c.agent, sessions.c.owner, sessions.c.labels)
        .join_from(calls, sessions, sessions.c.id == calls.c.root_session)
        .join(replies, replies.c.id == calls.c.reply_id)
        .where(IS_WAITING, *_of_session(query), matches.of_call(query.any_of))
    )
    if session is not None:
        these = these.where(calls.c.root_session == session)
    if query.agent is not None:
        these = these.where((replies.c.agent == query.agent) | (sessions.c.agent == query.agent))
    if query.answered_by is not None:
        these = these.where(_ROLE.in_(query.answered_by))
    # With few sessions to look in, sorting their calls beats reading all in order of age. Adding
    # zero keeps the database from the index that has that order.
    is_narrow = session is not None or query.owner is not None
    age = calls.c.waiting_since + 0 if is_narrow else calls.c.waiting_since
    page = these.order_by(age, calls.c.root_session, calls.c.id)
    return [
        PendingCall.of(
            CallRecord.model_validate(decode(row.record)),
            row.root_session,
            row.root_reply,
            agent=row.agent,
            owner=row.owner,
            labels=decode(row.labels or "{}"),
            since=_time(row.waiting_since),
        )
        for row in tx.execute(page.limit(query.limit).offset(query.offset))
    ]


def list_replies(tx: Transaction, session: str) -> list[ReplyInfo]:
    these = select(replies.c.id).where(replies.c.session_id == session, ~replies.c.rewound)
    costs = usage.costs(tx.connection, these)
    return [
        ReplyInfo(
            id=reply.id,
            session=session,
            agent=reply.agent,
            run_id=reply.run_id,
            status=status_of(tx, reply),
            finished_reason=(result := result_of(tx, reply.id)) and result.finished_reason,
            error=result and result.error,
            created_at=_time(reply.created_at),
            ended_at=_time(reply.ended_at) if reply.ended_at else None,
            usage=reply.progress.usage,
            cost=costs.get(reply.id),
        )
        for reply in tx.peek_replies(tx.execute(these).scalars())
    ]


def status_of(tx: Transaction, reply: StoredReply) -> ReplyStatus:
    def child_is_parked(call_id: str, child: SubAgent) -> bool:
        return any(status_of(tx, its) == "parked" for its in tx.peek_replies([child.id]))

    has_ended = reply.ended_at is not None
    latest = [] if has_ended else reply.calls()
    return reply_status(
        latest, child_is_parked, is_stopping=reply.progress.stopping, has_ended=has_ended
    )


def _of_session(query: Query) -> Iterable[ColumnElement[bool]]:
    if query.owner is not None:
        yield sessions.c.owner == query.owner
    for name, value in query.labels.items():
        own = labels.alias()
        yield exists().where(
            own.c.session_id == sessions.c.id, own.c.name == name, own.c.value == value
        )


def _with_status(tx: Transaction, these: Select[Any], status: SessionStatus) -> Select[Any]:
    """As `status_of` has it, but for the instant between two steps beside a waiting call."""
    if status == "ended":
        is_open = (replies.c.id == sessions.c.reply_id) & replies.c.ended_at.is_(None)
        return these.where(~exists().where(is_open))
    # Written as a subquery, this leaves the database to go from one open reply to the next.
    waits = select(calls.c.id).where(calls.c.root_session == sessions.c.id, IS_WAITING).limit(1)
    is_running = sessions.c.id.in_(_running_beside_a_wait(tx))
    is_parked = waits.scalar_subquery().is_not(None) & ~is_running
    is_root = func.coalesce(sessions.c.root, sessions.c.id) == replies.c.session_id
    these = these.join(replies, replies.c.session_id == sessions.c.id)
    is_wanted = is_parked if status == "waiting" else ~is_parked
    return these.where(replies.c.ended_at.is_(None), case((is_root, is_wanted), else_=False))


def _running_beside_a_wait(tx: Transaction) -> list[str]:
    """Only a session with a step under way can be one, and those are few."""
    stepping = tx.peek_replies(tx.execute(select(attempts.c.reply_id)).scalars())
    waiting = select(calls.c.root_reply).where(
        IS_WAITING, calls.c.root_session.in_({reply.root_session for reply in stepping})
    )
    roots = tx.peek_replies(tx.execute(waiting).scalars())
    return [root.session for root in roots if status_of(tx, root) == "running"]


def _newest_first(
    tx: Transaction, these: Select[Any], query: Query, status: SessionStatus | None
) -> Select[Any]:
    """Order by whichever copy of the time is in the index of the narrowest filter."""
    newest: Any = sessions.c.updated_at
    if query.owner is not None:
        return these.order_by(newest.desc(), sessions.c.id)
    if status in ("running", "waiting"):
        newest = replies.c.created_at
    elif query.labels:
        name, value = min(query.labels.items(), key=lambda label: _count_with(tx, *label))
        is_labelled = (labels.c.name == name) & (labels.c.value == value)
        these = these.join(labels, (labels.c.session_id == sessions.c.id) & is_labelled)
        newest = labels.c.updated_at
    elif query.agent is None:
        # `root` is null in every row, but Postgres reads the index in order only if it is named.
        these = these.where(sessions.c.root.is_(None)).order_by(sessions.c.root.desc())
    return these.order_by(newest.desc(), sessions.c.id)


def _count_with(tx: Transaction, name: str, value: str) -> int:
    some = select(labels.c.name).where(labels.c.name == name, labels.c.value == value)
    count = select(func.count()).select_from(some.limit(_MANY_SESSIONS).subquery())
    return tx.execute(count).scalar_one()


def _describe(tx: Transaction, found: Iterable[Any]) -> list[SessionInfo]:
    rows = list(found)
    stored = {reply.id: reply for reply in tx.peek_replies(r.reply_id for r in rows if r.reply_id)}
    roles: dict[str, list[str]] = {}
    asked = select(calls.c.root_session, calls.c.answered_by).distinct()
    asked = asked.where(
        calls.c.root_session.in_([row.id for row in rows]), calls.c.answered_by.is_not(None)
    )
    for session, role in tx.execute(asked):
        roles.setdefault(session, []).append(role)

    def describe(row: Any) -> SessionInfo:
        reply = stored.get(row.reply_id)
        result = reply and result_of(tx, reply.id)
        derived = {
            "labels": decode(row.labels or "{}"),
            "agent": reply.agent if reply else row.agent or "",
            "reply_id": row.reply_id or "",
            "status": _AS_A_SESSIONS[status_of(tx, reply)] if reply else "ended",
            "finished_reason": result and result.finished_reason,
            "updated_at": _time(row.updated_at),
            "answered_by": sorted(roles.get(row.id, ())),
        }
        return SessionInfo.model_validate(row._asdict() | derived)

    return list(map(describe, rows))


def _time(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, UTC)
