"""Erasing sessions and pruning event logs."""

from sqlalchemy import delete, select, update

from perdure.store.message_queue import next_queued
from perdure.store.schema import (
    blobs,
    calls,
    checkpoints,
    effects,
    entries,
    events,
    interrupts,
    labels,
    news,
    notifications,
    pending_messages,
    replies,
    sessions,
    signal_outcomes,
)
from perdure.store.transaction import Transaction


def runs_of(tx: Transaction, session: str) -> dict[str, list[str]]:
    """The first run of every reply of a session and of its sub-agents, by workflow id."""
    family = select(sessions.c.id).where((sessions.c.id == session) | (sessions.c.root == session))
    runs: dict[str, list[str]] = {}
    every = select(replies.c.session_id, replies.c.run_id).where(replies.c.session_id.in_(family))
    for workflow_id, run_id in tx.execute(every):
        runs.setdefault(workflow_id, []).append(run_id)
    return runs


def erase(tx: Transaction, session: str) -> bool:
    """Delete a session and its sub-agents, unless a reply is open or queued. Usage stays."""
    this = select(sessions.c.reply_id).where(sessions.c.id == session).with_for_update()
    latest = select(replies.c.ended_at).where(replies.c.id == tx.execute(this).scalar())
    is_open = any(ended_at is None for ended_at in tx.execute(latest).scalars())
    if is_open or next_queued(tx, session):
        return False
    children = tx.execute(select(sessions.c.id).where(sessions.c.root == session)).scalars()
    for member in [session, *children]:
        its_replies = select(replies.c.id).where(replies.c.session_id == member)
        for table in (events, signal_outcomes, interrupts, notifications):
            tx.execute(delete(table).where(table.c.reply_id.in_(its_replies)))
        for table in (entries, checkpoints, effects, labels, pending_messages, blobs, replies):
            tx.execute(delete(table).where(table.c.session_id == member))
        tx.execute(delete(sessions).where(sessions.c.id == member))
    tx.execute(delete(news).where(news.c.session_id == session))
    tx.execute(delete(calls).where(calls.c.root_session == session))
    return True


def prune(tx: Transaction, ended_before: float) -> int:
    """Drop the events of some replies that ended before a time. Returns how many; 0 when done."""
    old = select(replies.c.id).where(replies.c.ended_at < ended_before, ~replies.c.pruned)
    # A few at a time, so that running replies never wait long for the lock. Without the order,
    # Postgres would look for them by a scan, past all that are pruned already.
    ids = tx.execute(old.order_by(replies.c.ended_at).limit(100)).scalars().all()
    for table in (events, signal_outcomes, interrupts):
        tx.execute(delete(table).where(table.c.reply_id.in_(ids)))
    tx.execute(update(replies).where(replies.c.id.in_(ids)).values(pruned=True))
    return len(ids)
