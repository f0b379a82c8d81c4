"""Clearing values that cannot be decrypted out of an erasure's way, since they are to go anyway.

If nothing tells any more how a call ended, its business key counts as spent.
"""

from typing import Any

from sqlalchemy import Row, Table, delete, select, update

from perdure.core.calls import close
from perdure.core.ledger.postings import Phase, Posting
from perdure.core.messages import CallState
from perdure.core.records.erasures import Selection
from perdure.store.engine.prepared_statements import IsAmong
from perdure.store.erasure.coverage import OF_A_SESSION, Condition, family_of, matching
from perdure.store.keys.damage import each_sound
from perdure.store.ledger import postings
from perdure.store.schema import calls, ledger, replies, sessions, storage, storage_changes
from perdure.store.schema.columns import Content, Digest, content_of
from perdure.store.schema.json_text import Refused
from perdure.store.transaction import Transaction

_PHASES = {"done": Phase.DONE, "failed": Phase.FAILED, "undone": Phase.UNDONE}


def session(tx: Transaction, id: str) -> bool:
    """Says whether the session had any damaged value. If so, its replies are ended."""
    tx.lock_session(id)
    family = family_of(tx, id)
    places = {table: is_its(family) for table, is_its in OF_A_SESSION.items()}
    if not _clear(tx, places | {ledger: ledger.c.home == id}):
        return False
    for reply, call in tx.calls(calls.c.root_session == id):
        if call.state != CallState.FINISHED:
            reply.apply(close(call))
    are_open = IsAmong.these(replies.c.id, family.replies) & replies.c.ended_at.is_(None)
    for reply in tx.replies(tx.execute(select(replies.c.id).where(are_open)).scalars()).values():
        reply.ended_at = tx.now
    its_calls = select(calls.c.id).where(calls.c.root_session == id)
    in_line = select(ledger).where(ledger.c.home == id, ledger.c.line.is_not(None))
    for row in tx.execute(in_line.where(ledger.c.call_id.not_in(its_calls))).all():
        _replace_posting(tx, row)
    return True


def outside_sessions(tx: Transaction, wanted: Selection) -> bool:
    """Like `session`, for shared storage and for the ledger entries of deleted sessions."""
    tables = () if wanted.is_by_age else (storage, storage_changes, ledger)
    return _clear(tx, {table: matching(tx, table, wanted) for table in tables})


def _clear(tx: Transaction, places: dict[Table, Condition]) -> bool:
    damaged = [
        (table, row)
        for table, these in places.items()
        if content_of(table)
        for row in tx.execute(select(table).where(these))
        if any(isinstance(value, Refused) for value in row)
    ]
    for table, row in damaged:
        if table is ledger and isinstance(row.body, Refused):
            _replace_posting(tx, row)
        elif table is ledger:
            tx.execute(update(ledger).where(ledger.c.id == row.id).values(output=None))
        elif table is sessions or table is replies:  # these rows lead to the histories
            blank = {column.name: None if column.nullable else "{}" for column in content_of(table)}
            tx.execute(update(table).where(table.c.id == row.id).values(blank))
        else:  # a name that cannot be read cannot single out its row, so its neighbours go too
            key = (one for one in table.primary_key if not isinstance(one.type, Content | Digest))
            this = (column == row._mapping[column] for column in key)
            tx.execute(delete(table).where(places[table], *this))
    return bool(damaged)


def _replace_posting(tx: Transaction, row: Row[Any]) -> None:
    posting = Posting(
        session=row.session_id,
        call_id=row.call_id,
        tool=row.tool,
        agent="unknown",
        owner=row.owner,
        phase=_PHASES.get(row.status, Phase.UNKNOWN),
        status=row.status or "in_doubt",
        key=row.spent_key or row.line,
        started_at=row.at or tx.now,
        is_erased=True,
    )
    columns = postings.columns_of(posting) | {"output": None}
    tx.execute(update(ledger).where(ledger.c.id == row.id), columns)
    behind = tx.execute(postings.POSTINGS.where(ledger.c.line == (row.line or ""))).all()
    for key in {waiting.key for waiting in each_sound(postings.read, behind) if waiting.key}:
        postings.remind_of_key(tx, key)
