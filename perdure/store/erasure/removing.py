"""The transactions of an erasure. Each is short, counts what it removes, and may be repeated."""

from collections.abc import Sequence

from sqlalchemy import delete, select, update

from perdure.core.ledger.pauses import Pause
from perdure.core.records.erasures import Selection
from perdure.store import outbox, schema
from perdure.store.engine.prepared_statements import IsAmong
from perdure.store.erasure import accounts, coverage, finding, jobs
from perdure.store.erasure.accounts import Names
from perdure.store.erasure.coverage import matching, rows_of
from perdure.store.jobs import batch_items, batches, replays, schedules
from perdure.store.jobs.batch_items import UNENDED, State, in_state
from perdure.store.keys.damage import each_sound
from perdure.store.ledger import pauses
from perdure.store.outbox import Destination
from perdure.store.reads.filters import IS_IN_DOUBT
from perdure.store.replies import interrupts, lifecycle
from perdure.store.schema import calls, decode, encode, ledger, load, replies, sessions
from perdure.store.sessions import cleanup, storage_changes
from perdure.store.transaction import Transaction
from perdure.store.workers import workers
from perdure.store.workers.worker_locks import WorkerLocks

_SCOPES_AT_ONCE = 20


def shut_out(tx: Transaction, id: str) -> list[str]:
    """Revoke the tokens, drop the replays and cancel the batches. Returns those batches."""
    if (wanted := (job := jobs.locked(tx, id)).wanted) is None:
        return []
    tokens, replayed, batched = (
        list(rows_of(tx, table, wanted))
        for table in (schema.tokens, schema.replays, schema.batches)
    )
    revoked = IsAmong.these(schema.tokens.c.hash, (row.hash for row in tokens))
    tx.execute(delete(schema.tokens).where(revoked))
    for row in replayed:
        replays.remove(tx, row.id)
        outbox.clear_line(tx, Destination.REPLAY, replays.queue_of(row.id))
    for row in batched:
        batches.cancel(tx, row.id)
    jobs.save(tx, job, tokens=len(tokens), replays=len(replayed))
    return [row.id for row in batched]


def is_starting_items(tx: Transaction, batch: str) -> bool:
    starting = select(schema.batch_items.c.position).where(in_state(batch, State.STARTING))
    return tx.execute(starting.limit(1)).first() is not None


def batch(tx: Transaction, id: str, batch_id: str) -> None:
    """Remove a batch. The sessions of its items are stopped and erased as any others are."""
    job = jobs.locked(tx, id)
    batch_items.lock(tx, batch_id)
    if job.wanted and batches.task_queue_of(tx, batch_id):
        unended = in_state(batch_id, *UNENDED)
        tx.execute(update(schema.batch_items).where(unended).values(state=State.FAILED))
        batches.remove(tx, batch_id)
        outbox.clear_line(tx, Destination.BATCH, batch_id)
        jobs.save(tx, job.but(batches=[*job.batches, batch_id]), batches=1)


def schedule(tx: Transaction, id: str, schedule_id: str) -> None:
    if (job := jobs.locked(tx, id)).wanted and schedules.remove(tx, schedule_id):
        jobs.save(tx, job.but(schedules=[*job.schedules, schedule_id]), schedules=1)


def stop(tx: Transaction, session: str) -> None:
    """Drop a session's unread messages, and interrupt its reply."""
    _drop_unread(tx, session)
    if (reply := tx.latest_reply(session)) and not reply.ended_at:
        interrupts.send(tx, session, reply.id)


def is_working(tx: Transaction, locks: WorkerLocks, ids: Sequence[str]) -> bool:
    """Whether a live worker has yet to end a reply or a step of these sessions."""
    if not (live := [worker.id for worker in workers.live(tx, locks, None)]):
        return False
    theirs = select(replies.c.id).where(IsAmong.these(replies.c.session_id, ids))
    attempts = schema.attempts.c
    steps = select(attempts.step).where(attempts.reply_id.in_(theirs), attempts.worker_id.in_(live))
    return bool(finding.busy(tx, ids) or tx.execute(steps.limit(1)).first())


def end_by_force(tx: Transaction, session: str) -> None:
    """End a reply that no worker has ended. A call that was running is left in doubt."""
    _drop_unread(tx, session)
    if (reply := tx.latest_reply(session)) and not reply.ended_at:
        lifecycle.close_orphan(tx, reply.id)


def session(tx: Transaction, id: str, session: str, *, is_fork: bool) -> None:
    """Erase a session whose histories are gone, unless it is busy again or no longer selected."""
    if (wanted := (job := jobs.locked(tx, id)).wanted) is None:
        return
    tx.lock_session(session)
    is_meant = finding.others_forks(tx, wanted) if is_fork else finding.own(tx, wanted)
    this = select(sessions.c.labels).where(sessions.c.id == session, is_meant)
    if (row := tx.execute(this).first()) is None:
        return
    family, names = coverage.family_of(tx, session), Names(tx, wanted, job.salt)
    entries = tx.execute(select(ledger.c.id).where(ledger.c.home == session)).scalars().all()
    doubts = tx.execute(select(calls.c.id).where(calls.c.root_session == session, IS_IN_DOUBT))
    counts = {"others_forks" if is_fork else "sessions": 1, "doubts": len(doubts.all())}
    labels = None if wanted.is_by_age else names.labels(decode(row.labels or "{}"))
    if not cleanup.erase(tx, session, keeps_ledger=True, nameless_with=labels):
        return
    if not wanted.is_by_age:
        counts["usage_rows"] = accounts.of_session(tx, names, entries, family.replies)
        counts["ledger_entries"] = len(entries)
    jobs.save(tx, job, **counts)


def shared_storage(tx: Transaction, id: str) -> bool:
    """Delete some of the values that the selection's sessions set last. Says if there were any."""
    if (wanted := (job := jobs.locked(tx, id)).wanted) is None:
        return False
    storage, log, removed = schema.storage, schema.storage_changes, 0
    these = matching(tx, storage, wanted)
    scopes = select(storage.c.scope).where(these).distinct().limit(_SCOPES_AT_ONCE)
    for scope in sorted(tx.execute(scopes).scalars()):
        storage_changes.lock_shared(tx, scope)
        for row in tx.execute(select(storage).where(these, storage.c.scope == scope)).all():
            storage_changes.note_erasure(tx, scope, row.key)
        removed += tx.execute(delete(storage).where(these, storage.c.scope == scope)).rowcount
    # Another's open reply may have replaced such a value, and a retry would put it back.
    for row in tx.execute(
        select(log).where(log.c.position.is_(None), matching(tx, log, wanted))
    ).all():
        storage_changes.note_erasure(tx, row.scope, row.key)
    jobs.save(tx, job, stored_values=removed)
    return removed > 0


def accounts_left(tx: Transaction, id: str, entries: Sequence[int], made: Sequence[str]) -> None:
    if wanted := (job := jobs.locked(tx, id)).wanted:
        stripped = accounts.strip_left(tx, Names(tx, wanted, job.salt), entries, made)
        jobs.save(tx, job, ledger_entries=len(entries), usage_rows=stripped)


def sums(tx: Transaction, id: str, ids: Sequence[str]) -> None:
    if wanted := (job := jobs.locked(tx, id)).wanted:
        accounts.strip_sums(tx, Names(tx, wanted, job.salt), ids)


def lift_pauses(tx: Transaction, id: str) -> None:
    """A tenant's pauses go once nothing is left for them to hold back."""
    if (wanted := (job := jobs.locked(tx, id)).wanted) is None:
        return
    theirs = [load(Pause, row.body) for row in rows_of(tx, schema.pauses, wanted)]
    for pause in theirs:
        pauses.lift(tx, pause.tool, pause.agent, pause.labels)
    _unsign_pauses(tx, wanted)
    jobs.save(tx, job, pauses=len(theirs))


def _unsign_pauses(tx: Transaction, wanted: Selection) -> None:
    rows = tx.execute(select(schema.pauses)).all()
    for scope, pause in each_sound(lambda row: (row.scope, load(Pause, row.body)), rows):
        if pause.by and wanted.covers(pause.by, pause.labels):
            this = update(schema.pauses).where(schema.pauses.c.scope == scope)
            tx.execute(this, {"body": encode(pause.but(by=None).dump())})


def _drop_unread(tx: Transaction, session: str) -> None:
    """Drop unread messages. Withdrawing them would need a worker to start a reply for each."""
    tx.lock_session(session)
    tx.latest_reply(session)  # its lock keeps a turn from taking them meanwhile
    waiting = schema.pending_messages
    tx.execute(update(waiting).where(waiting.c.session_id == session).values(state="taken"))
