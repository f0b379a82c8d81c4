"""The calls whose wait has ended, as a list across sessions."""

from datetime import UTC, datetime

from sqlalchemy import select

from perdure.core.calls import CallRecord
from perdure.core.session_records import AnsweredCall
from perdure.store import filters
from perdure.store.listings import Query, filters_of_past_calls
from perdure.store.schema import calls, decode, sessions
from perdure.store.transaction import Transaction

_ANSWERED = (
    select(*calls.c["record", "root_session", "reply_id", "late_result", "answered_at"])
    .add_columns(filters.CALLER.label("agent"), sessions.c.owner, sessions.c.labels)
    .join_from(calls, sessions, sessions.c.id == calls.c.root_session)
)


def latest_first(tx: Transaction, session: str | None, query: Query) -> list[AnsweredCall]:
    wanted, time = filters_of_past_calls(query), calls.c.answered_at
    these = filters.calls_by_time(tx, _ANSWERED, wanted, session, time, latest_first=True)
    page = these.limit(query.limit).offset(query.offset)
    return [
        AnsweredCall.of(
            CallRecord.model_validate(decode(row.record)),
            session=row.root_session,
            reply_id=row.reply_id,
            agent=row.agent,
            owner=row.owner,
            labels=decode(row.labels or "{}"),
            late_result=row.late_result and decode(row.late_result),
            answered_at=datetime.fromtimestamp(row.answered_at, UTC),
        )
        for row in tx.execute(page)
    ]
