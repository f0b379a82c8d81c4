"""Reading one page of a list, from a count or from a cursor.

A count loses its place when an earlier row vanishes, as a waiting call does once it is answered.
A cursor holds the sort key of the last row instead, and the next page begins after that key.
"""

from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, Row, Select, false, select, tuple_, union_all

from perdure.core.records.lists import Cursor, Page, Query, bad_offset
from perdure.store.transaction import Transaction


class Sorted(NamedTuple):
    """Rows, and the columns that give each of them a place of its own."""

    rows: Select[*tuple[Any, ...]]
    key: tuple[ColumnElement[Any], ...]


def read(
    tx: Transaction,
    name: str,
    query: Query,
    *sources: Sorted,
    latest_first: bool = False,
    as_of: float = 0,
) -> Page[Row[Any]]:
    """A page of the list `name`, merged from sources that have the same columns.

    Args:
        latest_first: The key's first column descends.
        as_of: For the cursor of a list whose rows move.
    """
    offset, limit = query.get("offset", 0), query.get("limit")
    at, types = Cursor.read(offset), [column.type.python_type for column in sources[0].key]
    if at.list and (at.list, [*map(type, at.key)]) != (name, types):
        raise bad_offset(offset)
    skip, names = 0 if at.list else at.skipped, [f"key_{n}" for n in range(len(types))]
    # One row more than the limit tells whether there is another page.
    most = limit and limit + 1

    def in_order(rows: Select[Any], first: Any, *rest: Any) -> Select[Any]:
        return rows.order_by(first.desc() if latest_first else first, *rest)

    def past_cursor(rows: Select[Any], key: tuple[ColumnElement[Any], ...]) -> Select[Any]:
        if at.list:
            (first, *rest), (value, *values) = key, at.key
            is_past_tie = tuple_(*rest) > tuple(values) if rest else false()
            is_reached = first <= value if latest_first else first >= value
            rows = rows.where(is_reached, (first != value) | is_past_tie)
        return in_order(rows.add_columns(*map(ColumnElement.label, key, names)), *key)

    these, *more = (past_cursor(*source) for source in sources)
    if more:
        heads = (select(one.limit(most and skip + most).subquery()) for one in (these, *more))
        merged = union_all(*heads).subquery()
        these = in_order(select(merged), *merged.c[*names])
    rows = tx.execute(these.limit(most).offset(skip)).all()
    page = Page(rows[:limit])
    page.skipped = at.skipped
    if len(rows) > len(page):
        key, skipped = page[-1][-len(names) :], at.skipped + len(page)
        page.next = str(Cursor(skipped=skipped, list=name, key=key, as_of=as_of))
    return page
