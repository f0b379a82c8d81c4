"""The filters of the lists, and the choice of the index from which a page is read.

Neither database chooses well. SQLite keeps no statistics here, and Postgres cannot tell that one
tenant is large and another small. A wrong choice reads the whole store for a page of twenty rows.
So a sample of each filter's matches is read first. The page then comes from the narrowest filter,
and the others are checked row by row, in a form for which the database can use no index.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, Select, and_, case, false, func, or_, select, true

from perdure.core.permissions import APPROVER
from perdure.core.session_records import Match
from perdure.store.schema import calls, labels, replies, sessions
from perdure.store.transaction import Transaction

IS_WAITING = calls.c.waiting_since.is_not(None)
IS_IN_DOUBT = calls.c.in_doubt_since.is_not(None)
IS_SUSPENDED = calls.c.wakes_at.is_not(None) | calls.c.awaits_host.is_not(None)
# The filters' subqueries have names of their own for the tables, which the outer query may use too.
_calls, _labels, _replies, _sessions = (one.alias() for one in (calls, labels, replies, sessions))
CALLER = select(_replies.c.agent).where(_replies.c.id == calls.c.reply_id).scalar_subquery()
"""The agent that made a call."""
# This many matches are enough to tell a rare value from a common one.
_SAMPLE = 200


class Index(NamedTuple):
    """How to read from an index the sessions for which a filter may hold."""

    id: ColumnElement[Any]
    condition: ColumnElement[bool]
    newest: ColumnElement[Any] | None = None
    """The column that has the sessions' order, if the index has one."""


@dataclass(frozen=True)
class Filter:
    holds: ColumnElement[bool]
    """For a row of `sessions`, or in a list of calls for that and the call."""
    index: Index | None = None
    is_scarce: bool = False
    """Whether its sessions are few in any store, though they may be most of the newest."""


def owned_by(owner: str) -> Filter:
    return _on_sessions(sessions.c.owner == owner)


def of_agent(agent: str) -> Filter:
    return _on_sessions(sessions.c.agent == agent)


def hidden(is_hidden: bool) -> Filter:
    return _on_sessions(sessions.c.hidden == true()) if is_hidden else Filter(~sessions.c.hidden)


def labelled(name: str, value: str) -> Filter:
    own = select(_labels.c.value).where(
        _labels.c.session_id == sessions.c.id, _labels.c.name == name
    )
    is_label = (labels.c.name == name) & (labels.c.value == value)
    index = Index(labels.c.session_id, is_label, labels.c.updated_at)
    return Filter(own.scalar_subquery() == value, index)


def having_asked(roles: Collection[str]) -> Filter:
    """A call of the session waits for one of the roles, or has waited."""
    asks = _calls.c.answered_by.in_(roles)
    holds = _has_call(sessions.c.id, _calls.c.answered_by.is_not(None), _row_by_row(asks))
    return Filter(holds, Index(_calls.c.root_session, asks))


def open_and(*, is_parked: bool, running: Collection[str]) -> Filter:
    """A session with a call that waits or is suspended is parked, unless it is among `running`."""
    is_suspended = _calls.c.wakes_at.is_not(None) | _calls.c.awaits_host.is_not(None)

    def is_wanted(session: ColumnElement[Any]) -> ColumnElement[bool]:
        waits = _has_call(session, _calls.c.waiting_since.is_not(None))
        parked = (waits | _has_call(session, is_suspended)) & session.not_in(running)
        return parked if is_parked else ~parked

    id = replies.c.session_id
    index = Index(
        id, replies.c.ended_at.is_(None) & _row_by_row(is_wanted(id)), replies.c.created_at
    )
    return Filter(is_wanted(sessions.c.id) & ~ENDED.holds, index, is_scarce=not is_parked)


def called_by(agent: str) -> Filter:
    """The agent made the call, or it is the agent of the call's session."""
    root = select(func.coalesce(_sessions.c.root, _sessions.c.id))
    id = root.where(_sessions.c.id == replies.c.session_id).correlate(replies).scalar_subquery()
    index = Index(id, (replies.c.agent == agent) & replies.c.ended_at.is_(None))
    return Filter((sessions.c.agent == agent) | (agent == CALLER), index)


def asking(roles: Collection[str]) -> Filter:
    # Most calls ask for the default role, so its index would narrow nothing.
    index = None if APPROVER in roles else having_asked(roles).index
    return Filter(calls.c.answered_by.in_(roles), index)


def matching(
    any_of: Sequence[Match] | None, asks: Callable[[Collection[str]], Filter]
) -> list[Filter]:
    """A lone match keeps the indexes of its parts. Several are checked row by row."""

    def parts(match: Match) -> Iterator[Filter]:
        if match.owner is not None:
            yield owned_by(match.owner)
        if match.not_owner is not None:
            yield Filter(sessions.c.owner.is_distinct_from(match.not_owner))
        if match.hidden is not None:
            yield hidden(match.hidden)
        if match.answered_by is not None:
            yield asks(match.answered_by)

    if any_of is None:
        return []
    if len(any_of) == 1:
        return list(parts(any_of[0]))
    each = (and_(true(), *(part.holds for part in parts(match))) for match in any_of)
    return [Filter(or_(false(), *each))]


ENDED = Filter(
    select(_replies.c.id)
    .where(_replies.c.id == sessions.c.reply_id, _replies.c.ended_at.is_(None))
    .scalar_subquery()
    .is_(None)
)


def newest_first(tx: Transaction, these: Select[Any], wanted: Sequence[Filter]) -> Select[Any]:
    """Those of `these` sessions that pass every filter, and that are not a sub-agent's."""
    is_root, updated_at = sessions.c.root.is_(None), sessions.c.updated_at
    these = these.where(_row_by_row(is_root, *(one.holds for one in wanted)))
    match _narrowest(tx, wanted):
        case list() as few:
            # Adding zero keeps the database from an index that has the order.
            these = these.where(sessions.c.id.in_(few)).order_by((updated_at + 0).desc())
        case Index(id, condition, newest) if newest is not None:
            joined = these if id is sessions.c.id else these.where(id == sessions.c.id)
            these = joined.where(condition).order_by(newest.desc())
        case _:
            # `root` is always null here, but Postgres reads the index in order only if it is named.
            these = these.where(is_root).order_by(sessions.c.root.desc(), updated_at.desc())
    return these.order_by(sessions.c.id)


def calls_by_time(
    tx: Transaction,
    these: Select[Any],
    wanted: Sequence[Filter],
    session: str | None,
    time: ColumnElement[Any],
    *,
    latest_first: bool = False,
) -> Select[Any]:
    """Those of `these` calls that have that time, and that pass every filter."""
    these = these.where(time.is_not(None), _row_by_row(*(one.holds for one in wanted)))
    if isinstance(few := _narrowest(tx, wanted) if session is None else [session], list):
        these, time = these.where(calls.c.root_session.in_(few)), time + 0
    return these.order_by(time.desc() if latest_first else time, calls.c.root_session, calls.c.id)


def _narrowest(tx: Transaction, wanted: Sequence[Filter]) -> list[str] | Index | None:
    """The ids of a filter's sessions if they are few. Otherwise the best index to read in order.

    That is the one whose sample reaches furthest back in time, since its sessions are the sparsest.
    """
    reach: list[tuple[float, Index]] = []
    for one in wanted:
        if (index := one.index) is None:
            continue
        sample: Select[*tuple[Any, ...]] = select(index.id).where(index.condition).limit(_SAMPLE)
        if index.newest is not None:
            sample = sample.add_columns(index.newest).order_by(index.newest.desc())
        if len(rows := tx.execute(sample).all()) < _SAMPLE:
            return [row[0] for row in rows]
        if index.newest is not None:
            reach.append((0 if one.is_scarce else rows[-1][1], index))
    return min(reach, key=itemgetter(0))[1] if reach else None


def _row_by_row(*conditions: ColumnElement[bool]) -> ColumnElement[bool]:
    return case((and_(true(), *conditions), true()), else_=false())


def _on_sessions(condition: ColumnElement[bool]) -> Filter:
    return Filter(condition, Index(sessions.c.id, condition, sessions.c.updated_at))


def _has_call(session: ColumnElement[Any], *conditions: ColumnElement[bool]) -> ColumnElement[bool]:
    """Postgres may answer an EXISTS by reading every such call first, but not this."""
    own = select(_calls.c.root_session).where(_calls.c.root_session == session, *conditions)
    return own.limit(1).scalar_subquery().is_not(None)
