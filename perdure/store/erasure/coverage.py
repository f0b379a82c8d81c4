"""How the rows of each table are traced to a session, or to an owner and labels.

Export reads by these lists, and erasure deletes by them. A test fails on a table that is in none.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from sqlalchemy import ColumnElement, Row, Table, and_, select, true

from perdure.core.ledger.pauses import Pause
from perdure.core.records.bearer_tokens import TokenInfo
from perdure.core.records.erasures import Selection
from perdure.store import schema
from perdure.store.engine.prepared_statements import IsAmong
from perdure.store.outbox import Destination
from perdure.store.reads.filters import has_label
from perdure.store.schema import ledger, ledger_labels, load, outbox, replies, sessions
from perdure.store.schema.json_text import Refused
from perdure.store.transaction import Transaction

Condition = ColumnElement[bool]


@dataclass(frozen=True)
class Family:
    """A session with its sub-agents' and those that its rewinds have kept, and their replies."""

    sessions: Sequence[str]
    replies: Sequence[str]


def _by_session(column: ColumnElement[str]) -> Callable[[Family], Condition]:
    return lambda family: IsAmong.these(column, family.sessions)


def _by_reply(column: ColumnElement[str]) -> Callable[[Family], Condition]:
    return lambda family: IsAmong.these(column, family.replies)


def _in_outbox(family: Family) -> Condition:
    others = [to for to in Destination if not to.is_for_a_session]
    return IsAmong.these(outbox.c.session_id, family.sessions) & outbox.c.destination.not_in(others)


def _is_used(family: Family) -> Condition:
    uses = select(schema.text_uses.c.name).where(OF_A_SESSION[schema.text_uses](family))
    return schema.texts.c.name.in_(uses)


OF_A_SESSION: dict[Table, Callable[[Family], Condition]] = {
    sessions: _by_session(sessions.c.id),
    schema.calls: _by_session(schema.calls.c.root_session),
    schema.holds: _by_session(schema.holds.c.session),
    outbox: _in_outbox,
    **{
        table: _by_session(table.c.session_id)
        for table in (
            *(replies, schema.entries, schema.checkpoints, schema.effects, schema.labels),
            *(schema.pending_messages, schema.blobs, schema.storage, schema.storage_changes),
            *(schema.news, schema.moves, schema.replay_items, schema.text_uses),
            *(schema.words, schema.unindexed),
        )
    },
    **{
        table: _by_reply(table.c.reply_id)
        for table in (
            *(schema.events, schema.signal_outcomes, schema.interrupts, schema.requests),
            *(schema.attempts, schema.reservations),
        )
    },
}
"""These rows go with their session."""
SHARED_BY_SESSIONS: dict[Table, Callable[[Family], Condition]] = {schema.texts: _is_used}
"""These rows go with the last session that uses them."""
OF_AN_OWNER = (
    *(schema.storage, schema.batches, schema.schedules, schema.replays),
    *(schema.tokens, schema.pauses, ledger, schema.usage),
)
"""`rows_of` finds these tables' rows. The ledger and usage only lose their names and content."""
WITH_ANOTHER_ROW = {
    schema.batch_items: schema.batches,
    ledger_labels: ledger,
    schema.sums: ledger,
}
"""Each is erased, or loses its names, together with the rows of that other table."""
NOBODYS = (
    *(schema.identity, schema.agents, schema.workers, schema.permits, schema.permit_requests),
    *(schema.erasures, schema.erased_sessions, schema.continuity, schema.keys),
)
"""These tables tell of workers, or have only hashes. An erasure drops its filter before it ends."""


def family_of(tx: Transaction, session: str, members: Sequence[str] = ()) -> Family:
    ids = {session, *members}
    for link in sessions.c["root", "kept_for"]:
        ids.update(tx.execute(select(sessions.c.id).where(link == session)).scalars())
    made = select(replies.c.id).where(IsAmong.these(replies.c.session_id, ids))
    return Family(sorted(ids), tx.execute(made).scalars().all())


def matching(tx: Transaction, table: Table, wanted: Selection) -> Condition:
    """Match rows by their owner and labels. An empty selection matches every row."""
    conditions = [] if wanted.owner is None else [table.c.owner == wanted.owner]
    conditions += (labelled(tx, table, *label) for label in wanted.labels.items())
    if table is schema.storage:  # the rest is found by its session
        conditions.append(table.c.session_id.is_(None))
    return and_(true(), *conditions)


def labelled(tx: Transaction, table: Table, name: str, value: str) -> Condition:
    if table is sessions or table is ledger:
        index = schema.labels if table is sessions else ledger_labels
        ids = select(index.c.session_id if table is sessions else index.c.ledger_id)
        return table.c.id.in_(ids.where(index.c.name == name, index.c.value == value))
    return has_label(tx, table, name, value)


def rows_of(tx: Transaction, table: Table, wanted: Selection) -> Iterator[Row[Any]]:
    """The rows of one of `OF_AN_OWNER`. Tokens and pauses have their labels in their bodies."""
    if table is schema.tokens:
        for row in tx.execute(select(table)).all():
            labels = {} if isinstance(row.body, Refused) else load(TokenInfo, row.body).labels
            if wanted.covers(row.name, labels):
                yield row
    elif table is schema.pauses:
        for row in tx.execute(select(table)).all():
            labels = {} if isinstance(row.body, Refused) else load(Pause, row.body).labels
            if wanted.covers(None, labels):
                yield row
    else:
        yield from tx.execute(select(table).where(matching(tx, table, wanted))).all()
