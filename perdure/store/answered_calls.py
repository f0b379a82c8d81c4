"""The calls whose wait has ended, as a list across sessions."""

from dataclasses import replace
from datetime import UTC, datetime

from sqlalchemy import select

from perdure.core.calls import CallRecord
from perdure.core.session_records import AnsweredCall
from perdure.store import filters
from perdure.store.filters import Filter
from perdure.store.listings import Query, filters_of_calls
from perdure.store.schema import calls, decode, sessions
from perdure.store.transaction import Transaction

_ANSWERED = (
    select(*calls.c["record", "root_session", "reply_id", "late_result", "answered_at"])
    .add_columns(filters.CALLER.label("agent"), sessions.c.owner, sessions.c.labels)
    .join_from(calls, sessions, sessions.c.id == calls.c.root_session)
)


def latest_first(tx: Transaction, session: str | None, query: Query) -> list[AnsweredCall]:
    # The index for an agent holds only its open replies, which is all that waiting calls need.
    wanted = [
        *filters_of_calls(replace(query, agent=None)),
        *([] if query.agent is None else [Filter(filters.called_by(query.agent).holds)]),
    ]
    time = calls.c.answered_at
    these = filters.calls_by_time(tx, _ANSWERED, wanted, session, time, latest_first=True)
    page = these.limit(query.limit).offset(query.offset)
    return [
        AnsweredCall.model_validate(
            dict(CallRecord.model_validate(decode(row.record)))
            | row._asdict()
            | {
                "session": row.root_session,
                "labels": decode(row.labels or "{}"),
                "late_result": row.late_result and decode(row.late_result),
                "answered_at": datetime.fromtimestamp(row.answered_at, UTC),
            }
        )
        for row in tx.execute(page)
    ]
