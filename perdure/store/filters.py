"""The filters of the lists, and the choice of the index from which a page is read.

Neither database chooses well. SQLite keeps no statistics here, and Postgres cannot tell that one
tenant is large and another small. A wrong choice reads the whole store for a page of twenty rows.
So the matches of each filter are counted, up to a bound. The narrowest filter's index is read, and
the other filters are checked row by row, in a form for which the database can use no index.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from sqlalchemy import ColumnElement, Select, and_, case, false, func, or_, select, true

from perdure.core.permissions import APPROVER
from perdure.core.session_records import Match
from perdure.store.schema import calls, labels, replies, sessions
from perdure.store.transaction import Transaction

IS_WAITING = calls.c.waiting_since.is_not(None)
# The filters' subqueries have names of their own for the tables, which the outer query may use too.
_calls, _labels, _replies, _sessions = (one.alias() for one in (calls, labels, replies, sessions))
CALLER = select(_replies.c.agent).where(_replies.c.id == calls.c.reply_id).scalar_subquery()
"""The agent that made a call."""
# Counting this far is enough to tell a rare value from a common one.
_MANY = 300


@dataclass(frozen=True)
class Filter:
    holds: ColumnElement[bool]
    """For a row of `sessions`, or in a list of calls for that and the call."""
    ids: Select[Any] | None = None
    """From an index, the sessions for which it may hold."""
    newest: ColumnElement[Any] | None = None
    """If that index also has the sessions' order: its column."""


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
    ids = select(labels.c.session_id).where(labels.c.name == name, labels.c.value == value)
    return Filter(own.scalar_subquery() == value, ids, labels.c.updated_at)


def having_asked(roles: Collection[str]) -> Filter:
    """A call of the session waits for one of the roles, or has waited."""
    asks = _calls.c.answered_by.in_(roles)
    ids = select(_calls.c.root_session).where(asks)
    return Filter(_has_call(_calls.c.answered_by.is_not(None), _row_by_row(asks)), ids)


def open_and(*, is_parked: bool, running: Collection[str]) -> Filter:
    """A session with a waiting call counts as parked, unless it is among the `running`."""
    parked = _has_call(_calls.c.waiting_since.is_not(None)) & sessions.c.id.not_in(running)
    ids = select(replies.c.session_id).where(replies.c.ended_at.is_(None))
    holds = (parked if is_parked else ~parked) & ~ENDED.holds
    return Filter(holds, ids, replies.c.created_at)


def called_by(agent: str) -> Filter:
    """The agent made the call, or it is the agent of the call's session."""
    ids = (
        select(
            select(func.coalesce(_sessions.c.root, _sessions.c.id))
            .where(_sessions.c.id == replies.c.session_id)
            .scalar_subquery()
        )
        .select_from(replies)
        .where(replies.c.agent == agent, replies.c.ended_at.is_(None))
    )
    return Filter((sessions.c.agent == agent) | (agent == CALLER), ids)


def asking(roles: Collection[str]) -> Filter:
    # A worker of an earlier release leaves the column empty, and so its calls are in no index.
    holds = func.coalesce(calls.c.answered_by, APPROVER).in_(roles)
    return Filter(holds, None if APPROVER in roles else having_asked(roles).ids)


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
    is_root = sessions.c.root.is_(None)
    these = these.where(_row_by_row(is_root, *(one.holds for one in wanted)))
    newest = (sessions.c.updated_at.desc(), sessions.c.id)
    ordered = (one for one in wanted if one.newest is not None)
    match _narrowest(tx, wanted) or next(ordered, None):
        case Filter(ids=Select() as ids, newest=None):
            # Adding zero keeps the database from an index that has the order.
            by_sorting = (sessions.c.updated_at + 0).desc()
            return these.where(_is_among(tx, sessions.c.id, ids)).order_by(
                by_sorting, sessions.c.id
            )
        case Filter(ids=Select() as ids, newest=ColumnElement() as at):
            if (id := ids.selected_columns[0]) is not sessions.c.id:
                these = these.where(id == sessions.c.id)
            assert ids.whereclause is not None
            return these.where(ids.whereclause).order_by(at.desc(), sessions.c.id)
    # `root` is null in every row, but Postgres reads the index in order only if it is named.
    return these.where(is_root).order_by(sessions.c.root.desc(), *newest)


def oldest_first(
    tx: Transaction, these: Select[Any], wanted: Sequence[Filter], session: str | None
) -> Select[Any]:
    """Those of `these` calls that wait, and that pass every filter."""
    these = these.where(IS_WAITING, _row_by_row(*(one.holds for one in wanted)))
    # With few sessions to look in, sorting their calls beats reading all in order of age.
    age: ColumnElement[Any] = calls.c.waiting_since + 0
    if session is not None:
        these = these.where(calls.c.root_session == session)
    elif (narrowest := _narrowest(tx, wanted)) and narrowest.ids is not None:
        these = these.where(_is_among(tx, calls.c.root_session, narrowest.ids))
    else:
        age = calls.c.waiting_since
    return these.order_by(age, calls.c.root_session, calls.c.id)


def _narrowest(tx: Transaction, wanted: Sequence[Filter]) -> Filter | None:
    """The filter with the fewest matches, unless all have many."""
    narrowest, fewest = None, _MANY
    for one in wanted:
        if one.ids is not None:
            count = select(func.count()).select_from(one.ids.limit(fewest).subquery())
            if (matches := tx.execute(count).scalar_one()) < fewest:
                narrowest, fewest = one, matches
    return narrowest


def _is_among(tx: Transaction, column: ColumnElement[Any], ids: Select[Any]) -> ColumnElement[bool]:
    return column.in_(tx.execute(ids).scalars().all())


def _row_by_row(*conditions: ColumnElement[bool]) -> ColumnElement[bool]:
    return case((and_(true(), *conditions), true()), else_=false())


def _on_sessions(condition: ColumnElement[bool]) -> Filter:
    ids = select(sessions.c.id).where(condition)
    return Filter(condition, ids, sessions.c.updated_at)


def _has_call(*conditions: ColumnElement[bool]) -> ColumnElement[bool]:
    """Postgres may answer an EXISTS by reading every such call first, but not this."""
    own = select(_calls.c.root_session).where(_calls.c.root_session == sessions.c.id, *conditions)
    return own.limit(1).scalar_subquery().is_not(None)
