"""Paging through batches or schedules. Their labels, unlike a session's, have no index."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, TypeVar

from sqlalchemy import ColumnElement, Table, select

from perdure.core.batch_records import BatchInfo
from perdure.core.schedules import ScheduleInfo
from perdure.core.session_details import SessionDetails, has_labels
from perdure.store.schema import decode, encode
from perdure.store.transaction import Transaction

R = TypeVar("R", BatchInfo, ScheduleInfo)


@dataclass(frozen=True)
class Page:
    wanted: SessionDetails
    """Its owner and its labels are the filters."""
    limit: int
    offset: int


def read(
    tx: Transaction, table: Table, kind: type[R], page: Page, order: Sequence[ColumnElement[Any]]
) -> list[R]:
    owner, labels = page.wanted.owner, page.wanted.labels
    these = select(table.c.body).order_by(*order)
    for name, value in labels.items():  # this only narrows, since SQLite ignores case
        these = these.where(table.c.labels.contains(encode({name: value})[1:-1], autoescape=True))
    if owner is None and not labels:
        these = these.limit(page.offset + page.limit)
    with tx.execute(these) as rows:
        found = (kind.model_validate(decode(body)) for (body,) in rows)
        fit = (
            one for one in found if owner in (None, one.owner) and has_labels(one.labels, labels)
        )
        return list(islice(fit, page.offset, page.offset + page.limit))
