"""Erasing sessions and pruning event logs."""

from functools import partial
from itertools import accumulate

from sqlalchemy import delete, select, update

from perdure.core.calls import CallRecord
from perdure.core.records.session_details import Labels
from perdure.store import schema
from perdure.store.engine.prepared_statements import IsAmong
from perdure.store.erasure.coverage import OF_A_SESSION, Family, family_of
from perdure.store.keys.damage import all_sound, each_sound
from perdure.store.ledger import erasing
from perdure.store.outbox import Destination, alarm_of
from perdure.store.reads import steps
from perdure.store.reads.filters import IS_IN_DOUBT
from perdure.store.replies import doubts, requests
from perdure.store.replies.message_queue import next_queued
from perdure.store.schema import calls, ledger, load, outbox, replies, sessions
from perdure.store.search import marks
from perdure.store.sessions import forks, tombstones
from perdure.store.sessions.effects import in_order
from perdure.store.transaction import Transaction

_LOGS_OF_A_REPLY = (schema.events, schema.signal_outcomes, schema.interrupts)
_EVENTS_AT_ONCE = 2000
# Taking words out of the index is slow, and a text may have other users, so each has its own way.
_LEFT_FOR_LATER = (schema.words, schema.unindexed, schema.text_uses)


def runs_of(tx: Transaction, session: str) -> dict[str, list[str]]:
    """The first run of every reply of a session and of its sub-agents, by workflow id."""
    return {
        id: list(tx.execute(select(replies.c.run_id).where(replies.c.session_id == id)).scalars())
        for id in _with_sub_agents(tx, session)
    }


def erase(
    tx: Transaction,
    session: str,
    *,
    keeps_ledger: bool = False,
    nameless_with: Labels | None = None,
) -> bool:
    """Delete a session and all that was kept for it, unless a reply is open or queued.

    Usage stays, and so do its forks, and what `erasing.py` keeps of its effects. That module
    explains the options.
    """
    tx.lock_session(session)
    this = select(sessions.c.reply_id).where(sessions.c.id == session).with_for_update()
    latest = select(replies.c.ended_at).where(replies.c.id == tx.execute(this).scalar())
    is_open = any(ended_at is None for ended_at in tx.execute(latest).scalars())
    if is_open or next_queued(tx, session):
        return False
    tx.calls(calls.c.root_session == session, IS_IN_DOUBT)  # nobody settles one meanwhile
    kept = select(sessions.c.id).where(sessions.c.kept_for == session)
    for id in tx.execute(kept).scalars().all():
        _delete(tx, id, family_of(tx, id))
    forks.leave(tx, session)
    doubts.leave_to_forks(tx, session)
    family = family_of(tx, session, _with_sub_agents(tx, session))
    _drop_reminders(tx, session)
    tombstones.add(tx, family.sessions)
    erasing.erase(tx, session, keeps_ledger, nameless_with)
    _delete(tx, session, family)
    requests.release_texts(tx, family.sessions)
    return True


def _delete(tx: Transaction, session: str, family: Family) -> None:
    # Its id may be taken again, by a stranger whose calls must hold nothing in these forks.
    source = tx.session_column(session, "source")
    tx.execute(update(sessions).where(sessions.c.source == session).values(source=source))
    for table, is_its in OF_A_SESSION.items():
        if table not in _LEFT_FOR_LATER:
            tx.execute(delete(table).where(is_its(family)))
    marks.forget(tx.connection, session)


def _drop_reminders(tx: Transaction, session: str) -> None:
    """These entries of the outbox name the session in their bodies, and may be due only in days."""
    posted = tx.execute(select(ledger.c.id).where(ledger.c.home == session)).scalars().all()
    asked = select(calls.c.id).where(
        calls.c.root_session == session, calls.c.answered_by.is_not(None)
    )
    alarms = [alarm_of(session, id)[0] for id in tx.execute(asked).scalars()]
    for to, ids in {Destination.RECONCILE: map(str, posted), Destination.ALARM: alarms}.items():
        are_its = IsAmong.these(outbox.c.session_id, ids)
        tx.execute(delete(outbox).where(outbox.c.destination == to, are_its))


def _with_sub_agents(tx: Transaction, session: str) -> list[str]:
    """A sub-agent that never opened has no row. Only its call tells that its task is stored."""
    made = each_sound(lambda row: load(CallRecord, row.record), in_order(tx, session))
    opened = tx.execute(select(sessions.c.id).where(sessions.c.root == session)).scalars()
    return sorted({session, *opened, *(call.child.id for call in made if call.child)})


def prune(tx: Transaction, ended_before: float) -> int:
    """Drop the events of some replies that ended before a time. Returns how many; 0 when done."""
    old = select(replies.c.id, replies.c.last_offset)
    old = old.where(replies.c.ended_at < ended_before, ~replies.c.pruned)
    # A few at a time, so that running replies never wait long for the lock. Without the order,
    # Postgres would look for them by a scan, past all that are pruned already. Without the lock,
    # a second prune could find their events gone, and keep no steps in place of the first's.
    rows = tx.execute(old.order_by(replies.c.ended_at).limit(50).with_for_update()).all()
    before = accumulate((row.last_offset for row in rows), initial=0)
    ids = [row.id for row, events in zip(rows, before, strict=False) if events < _EVENTS_AT_ONCE]
    all_sound(partial(steps.keep, tx), ids)
    for table in _LOGS_OF_A_REPLY:
        tx.execute(delete(table).where(table.c.reply_id.in_(ids)))
    tx.execute(update(replies).where(replies.c.id.in_(ids)).values(pruned=True))
    return len(ids)
