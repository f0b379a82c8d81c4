"""The effects of a session's calls, wherever those calls were made."""

from collections.abc import Iterator, Sequence

from sqlalchemy import bindparam, delete, insert, select, update

from perdure.core.calls import CallRecord
from perdure.core.effects import Effect, notice_of
from perdure.store.prepared_statements import Prepared
from perdure.store.schema import calls, decode, effects, encode, replies, sessions
from perdure.store.transaction import Transaction

_DROPPED = Prepared(
    select(effects.c.id)
    .where(effects.c.session_id == bindparam("session"), effects.c.key == bindparam("key"))
    .where(effects.c.call_id.is_(None))
    .limit(1)
)


def was_dropped(tx: Transaction, session: str, key: str) -> bool:
    return bool(_DROPPED.rows(tx.connection, session=session, key=key))


def read(tx: Transaction, session: str) -> list[Effect]:
    """Those that a session has from its latest cut. Its later calls are in their own table."""
    these = select(effects.c.body).where(effects.c.session_id == session).order_by(effects.c.id)
    return [Effect.model_validate(decode(body)) for body in tx.execute(these).scalars()]


def replace(tx: Transaction, session: str, new: Sequence[Effect]) -> None:
    tx.execute(delete(effects).where(effects.c.session_id == session))
    unique = list(dict.fromkeys(new))
    if rows := [{"key": e.key, "call_id": e.call_id, "body": encode(dict(e))} for e in unique]:
        tx.execute(insert(effects).values(session_id=session), rows)
    notice = notice_of(unique)
    this = update(sessions).where(sessions.c.id == session)
    tx.execute(this.values(dropped_calls=notice and encode(notice)))


def own_calls(tx: Transaction, session: str) -> Iterator[tuple[CallRecord, str]]:
    """Each call of a session or its sub-agents, with the session's own call that it came under."""
    every = (
        select(calls.c.reply_id, calls.c.record)
        .join_from(calls, replies, replies.c.id == calls.c.reply_id)
        .where(calls.c.root_session == session)
        .order_by(replies.c.created_at, calls.c.turn, calls.c.position)
    )
    found = [(id, CallRecord.model_validate(decode(record))) for id, record in tx.execute(every)]
    parents = {call.child.id: (reply_id, call.id) for reply_id, call in found if call.child}
    for reply_id, call in found:
        under = call.id
        while reply_id in parents:
            reply_id, under = parents[reply_id]
        yield call, under
