"""A list's `any_of`, as a condition that the database checks row by row."""

from collections.abc import Callable, Collection, Iterator, Sequence

from sqlalchemy import ColumnElement, and_, case, false, func, or_, select, true

from perdure.core.permissions import APPROVER
from perdure.core.session_records import Match
from perdure.store.schema import calls, sessions

Condition = ColumnElement[bool]
_calls = calls.alias()


def of_session(any_of: Sequence[Match] | None) -> Condition:
    def has_asked(roles: Collection[str]) -> Condition:
        own = (_calls.c.root_session == sessions.c.id) & _calls.c.answered_by.is_not(None)
        asking = select(_calls.c.root_session).where(own, _calls.c.answered_by.in_(roles))
        return asking.limit(1).scalar_subquery().is_not(None)

    return _any(any_of, has_asked)


def of_call(any_of: Sequence[Match] | None) -> Condition:
    return _any(any_of, func.coalesce(calls.c.answered_by, APPROVER).in_)


def _any(any_of: Sequence[Match] | None, asks: Callable[[Collection[str]], Condition]) -> Condition:
    def conditions(match: Match) -> Iterator[Condition]:
        if match.owner is not None:
            yield sessions.c.owner == match.owner
        if match.not_owner is not None:
            yield sessions.c.owner.is_distinct_from(match.not_owner)
        if match.hidden is not None:
            yield sessions.c.hidden == match.hidden
        if match.answered_by is not None:
            yield asks(match.answered_by)

    if any_of is None:
        return true()
    holds = or_(false(), *(and_(true(), *conditions(match)) for match in any_of))
    return case((holds, true()), else_=false())
