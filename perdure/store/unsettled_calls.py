"""The calls that are in doubt, as a list across sessions."""

from typing import Any

from sqlalchemy import Select, func, select

from perdure.core.base_record import moment
from perdure.core.calls import CallRecord
from perdure.core.session_records import UnsettledCall
from perdure.store import filters
from perdure.store.filters import IS_WAITING
from perdure.store.listings import Query, filters_of_past_calls
from perdure.store.schema import calls, decode, sessions
from perdure.store.transaction import Transaction

_COLUMNS = (
    *calls.c["record", "root_session", "root_reply", "late_result", "in_doubt_since"],
    *sessions.c["owner", "labels"],
    filters.CALLER.label("agent"),
)


def oldest_first(
    tx: Transaction, session: str | None, query: Query, is_waiting: bool | None
) -> list[UnsettledCall]:
    these = _matching(tx, select(*_COLUMNS), session, query, is_waiting)
    return [
        UnsettledCall.model_validate(
            dict(call := CallRecord.model_validate(decode(row.record)))
            | {
                "session": row.root_session,
                "reply_id": row.root_reply,
                "agent": row.agent,
                "owner": row.owner,
                "labels": decode(row.labels or "{}"),
                "since": moment(row.in_doubt_since),
                "late_result": row.late_result and decode(row.late_result),
                "is_waiting": call.is_waiting,
            }
        )
        for row in tx.execute(these.limit(query.limit).offset(query.offset))
    ]


def count(tx: Transaction, query: Query, is_waiting: bool | None) -> int:
    these = _matching(tx, select(func.count()), None, query, is_waiting)
    return int(tx.execute(these.order_by(None)).scalar_one())


def _matching(
    tx: Transaction, these: Select[Any], session: str | None, query: Query, is_waiting: bool | None
) -> Select[Any]:
    these = these.join_from(calls, sessions, sessions.c.id == calls.c.root_session)
    if is_waiting is not None:
        these = these.where(IS_WAITING if is_waiting else ~IS_WAITING)
    wanted = filters_of_past_calls(query)
    return filters.calls_by_time(tx, these, wanted, session, calls.c.in_doubt_since)
