"""Counting the calls that a batch or a schedule needs people for.

The counts start from the indexes of waiting calls and of doubts, so the items and firings that
need nobody cost nothing, however many they are.
"""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from sqlalchemy import ColumnElement, func, select

from perdure.core.base_record import Json
from perdure.core.permissions import APPROVER
from perdure.store.filters import IS_WAITING
from perdure.store.schema import calls
from perdure.store.transaction import Transaction


def count(
    tx: Transaction, session: ColumnElement[str], key: ColumnElement[Any], only: ColumnElement[bool]
) -> Mapping[Any, Json]:
    """The fields of `Waits` for each value of `key` that has any.

    Args:
        session: The column that ties the rows of `key`'s table to sessions.
        only: Which of those rows count.
    """
    found: defaultdict[Any, Json] = defaultdict(lambda: {"waits_for": {}, "in_doubt": 0})
    role = func.coalesce(calls.c.answered_by, APPROVER).label("role")
    waiting = (
        select(key.label("key"), role).where(IS_WAITING, session == calls.c.root_session, only)
    ).subquery()
    by_role = select(waiting.c.key, waiting.c.role, func.count()).group_by(*waiting.c)
    for value, name, number in tx.execute(by_role):
        found[value]["waits_for"][name] = number
    return dict(found)
