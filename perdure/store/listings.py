"""Lists of sessions, of their replies and of waiting calls, a page at a time."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from sqlalchemy import bindparam, func, select

from perdure.contracts.public import PendingCall
from perdure.core.base_record import Json, moment
from perdure.core.calls import CallRecord
from perdure.core.session_records import Match, ReplyInfo, SessionInfo, SessionStatus
from perdure.core.status import ReplyStatus, reply_status
from perdure.store import filters, message_queue, usage
from perdure.store.documents import lost
from perdure.store.filters import IS_SUSPENDED, IS_WAITING, Filter
from perdure.store.lifecycle import result_of
from perdure.store.prepared_statements import IsAmong, Prepared
from perdure.store.schema import attempts, calls, decode, replies, sessions
from perdure.store.transaction import StoredReply, Transaction

_SESSIONS = select(*(column for column in sessions.c if column is not sessions.c.memory))
_SESSION_STATUS: dict[ReplyStatus, SessionStatus] = {
    "running": "running",
    "parked": "waiting",
    "ended": "ended",
}
_PENDING = (
    select(*calls.c["record", "root_session", "root_reply", "waiting_since"])
    .add_columns(*sessions.c["owner", "labels"], filters.CALLER.label("agent"))
    .join_from(calls, sessions, sessions.c.id == calls.c.root_session)
)
_RESULTS = Prepared(
    select(replies.c.id, replies.c.result).where(IsAmong(replies.c.id, bindparam("ids")))
)
_same_reply = calls.alias()
_LAST_TURN = select(func.max(_same_reply.c.turn)).where(_same_reply.c.reply_id == replies.c.id)
# Those of each reply's last turn that has any. If a later turn has none, these are all finished.
_LAST_CALLS = Prepared(
    select(calls.c.reply_id, calls.c.record)
    .join_from(replies, calls, calls.c.reply_id == replies.c.id)
    .where(IsAmong(replies.c.id, bindparam("ids")), calls.c.turn == _LAST_TURN.scalar_subquery())
    .order_by(calls.c.position)
)
_ROLES = Prepared(
    select(calls.c.root_session, calls.c.answered_by)
    .where(IsAmong(calls.c.root_session, bindparam("ids")), calls.c.answered_by.is_not(None))
    .distinct()
)
_ROOT_OF_STEP = (
    select(func.coalesce(sessions.c.root, sessions.c.id))
    .join_from(replies, sessions, sessions.c.id == replies.c.session_id)
    .where(replies.c.id == attempts.c.reply_id)
    .correlate(attempts)
    .scalar_subquery()
)
_WAITING_BESIDE_A_STEP = Prepared(
    select(
        func.coalesce(
            *(
                select(calls.c.root_reply)
                .where(waits, calls.c.root_session == _ROOT_OF_STEP)
                .limit(1)
                .scalar_subquery()
                for waits in (IS_WAITING, IS_SUSPENDED)
            )
        )
    )
    .select_from(attempts)
    .distinct()
)
_SUSPENSIONS = Prepared(
    select(calls.c.root_reply, func.min(calls.c.wakes_at), func.max(calls.c.awaits_host))
    .where(IsAmong(calls.c.root_session, bindparam("ids")), IS_SUSPENDED)
    .group_by(calls.c.root_reply)
)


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
    wanted = _owner_and_labels(query) + filters.matching(query.any_of, filters.having_asked)
    if query.agent is not None:
        wanted.append(filters.of_agent(query.agent))
    if query.answered_by is not None:
        wanted.append(filters.having_asked(query.answered_by))
    if hidden is not None:
        wanted.append(filters.hidden(hidden))
    if status is not None:  # it goes last, being the dearest to check
        wanted.append(_with_status(tx, status))
    these = filters.newest_first(tx, _SESSIONS, wanted)
    return _describe(tx, tx.execute(these.limit(query.limit).offset(query.offset)))


def pending(tx: Transaction, session: str | None, query: Query | None = None) -> list[PendingCall]:
    query = query or Query()
    wanted = filters_of_calls(query)
    these = filters.calls_by_time(tx, _PENDING, wanted, session, calls.c.waiting_since)
    rows = tx.execute(these.limit(query.limit).offset(query.offset)).all()
    unread = message_queue.with_unread(tx, {row.root_session for row in rows}) if rows else {}
    return [
        PendingCall.of(
            CallRecord.model_validate(decode(row.record)),
            row.root_session,
            row.root_reply,
            agent=row.agent,
            owner=row.owner,
            labels=decode(row.labels or "{}"),
            since=moment(row.waiting_since),
            unread=unread.get(row.root_session, []),
        )
        for row in rows
    ]


def count_pending(tx: Transaction, query: Query) -> int:
    these = select(func.count()).join_from(calls, sessions, sessions.c.id == calls.c.root_session)
    counted = filters.calls_by_time(tx, these, filters_of_calls(query), None, calls.c.waiting_since)
    return int(tx.execute(counted.order_by(None)).scalar_one())


def filters_of_calls(query: Query) -> list[Filter]:
    """The role goes first, since checking it needs no look-up."""
    wanted = [] if query.answered_by is None else [filters.asking(query.answered_by)]
    wanted += _owner_and_labels(query) + filters.matching(query.any_of, filters.asking)
    if query.agent is not None:
        wanted.append(filters.called_by(query.agent))
    return wanted


def filters_of_past_calls(query: Query) -> list[Filter]:
    """The index for an agent holds only its open replies, which is all that waiting calls need."""
    by_agent = [] if query.agent is None else [Filter(filters.called_by(query.agent).holds)]
    return [*filters_of_calls(replace(query, agent=None)), *by_agent]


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
            created_at=moment(reply.created_at),
            ended_at=moment(reply.ended_at),
            usage=reply.progress.usage,
            cost=costs.get(reply.id),
        )
        for reply in tx.peek_replies(tx.execute(these).scalars())
    ]


def status_of(tx: Transaction, reply: StoredReply) -> ReplyStatus:
    return _statuses(tx, [reply])[reply.id]


def suspensions(tx: Transaction, stored: Iterable[StoredReply]) -> dict[str, Json]:
    """`wakes_at` and `awaits_host` by reply id, for those replies that have either."""
    open_sessions = [reply.session for reply in stored if reply.ended_at is None]
    rows = _SUSPENSIONS.rows(tx.connection, ids=IsAmong.pack(open_sessions))
    return {id: {"wakes_at": moment(at), "awaits_host": host} for id, at, host in rows}


def _statuses(tx: Transaction, stored: Collection[StoredReply]) -> dict[str, ReplyStatus]:
    """By reply id. The calls of all the replies are read at once, and then their sub-agents."""
    latest: defaultdict[str, list[CallRecord]] = defaultdict(list)
    if open_ids := [reply.id for reply in stored if reply.ended_at is None]:
        for id, record in _LAST_CALLS.rows(tx.connection, ids=IsAmong.pack(open_ids)):
            latest[id].append(CallRecord.model_validate(decode(record)))
    children = [call.child.id for own in latest.values() for call in own if call.child]
    below = _statuses(tx, tx.peek_replies(children)) if children else {}
    return {
        reply.id: reply_status(
            latest[reply.id],
            lambda _, child: below.get(child.id) == "parked",
            is_stopping=reply.progress.stopping,
            has_ended=reply.ended_at is not None,
        )
        for reply in stored
    }


def _owner_and_labels(query: Query) -> list[Filter]:
    owned = [] if query.owner is None else [filters.owned_by(query.owner)]
    return [*owned, *(filters.labelled(*label) for label in query.labels.items())]


def _with_status(tx: Transaction, status: SessionStatus) -> Filter:
    """As `status_of` has it, but for the instant between two steps beside a waiting call."""
    if status == "ended":
        return filters.ENDED
    # Only a session with a step under way can be running beside a wait, and those are few.
    roots = tx.peek_replies(id for (id,) in _WAITING_BESIDE_A_STEP.rows(tx.connection) if id)
    statuses = _statuses(tx, roots)
    running = [root.session for root in roots if statuses[root.id] == "running"]
    return filters.open_and(is_parked=status == "waiting", running=running)


def _describe(tx: Transaction, found: Iterable[Any]) -> list[SessionInfo]:
    rows = list(found)
    stored = {reply.id: reply for reply in tx.peek_replies(r.reply_id for r in rows if r.reply_id)}
    results = dict(_RESULTS.rows(tx.connection, ids=IsAmong.pack(stored)))
    statuses = _statuses(tx, stored.values())
    suspended = suspensions(tx, stored.values())
    roles: dict[str, list[str]] = {}
    for session, role in _ROLES.rows(tx.connection, ids=IsAmong.pack(row.id for row in rows)):
        roles.setdefault(session, []).append(role)

    def describe(row: Any) -> SessionInfo:
        reply = stored.get(row.reply_id)
        result = results.get(row.reply_id)
        derived = {
            "labels": decode(row.labels or "{}"),
            "agent": reply.agent if reply else row.agent or "",
            "reply_id": row.reply_id or "",
            "status": _SESSION_STATUS[statuses[reply.id]] if reply else "ended",
            "finished_reason": result and decode(result)["finished_reason"],
            "updated_at": moment(row.updated_at),
            "answered_by": sorted(roles.get(row.id, ())),
            "handoffs": decode(row.handoffs or "[]"),
        }
        return SessionInfo.model_validate(row._asdict() | derived | suspended.get(row.reply_id, {}))

    return list(map(describe, rows))
