"""All unfinished work that the store has, to compare with Temporal's."""

from collections.abc import Iterable
from dataclasses import dataclass

from sqlalchemy import select, update

from perdure.core.base_record import Json
from perdure.core.records.schedules import ScheduleInfo
from perdure.core.waits import FOR_A_PERSON, WaitKind
from perdure.store import outbox
from perdure.store.engine.prepared_statements import IsAmong
from perdure.store.jobs import batch_items, schedules
from perdure.store.jobs.batch_items import UNENDED, State, in_state
from perdure.store.keys.damage import each_sound
from perdure.store.outbox import Destination
from perdure.store.schema import agents, batches, calls, decode, pending_messages, replies
from perdure.store.schema import batch_items as items
from perdure.store.transaction import Transaction


@dataclass(frozen=True)
class OpenReply:
    id: str
    session: str
    agent: str
    run_id: str
    created_at: float
    root_id: str | None
    status: str


@dataclass(frozen=True)
class Inventory:
    replies: list[OpenReply]
    queued: list[tuple[str, str, Json]]
    """The session, the reply's id and the workflow's input of each queued message."""
    batches: dict[str, str]
    """The task queue of each batch that has not ended."""
    schedules: list[ScheduleInfo]
    queues: dict[str, set[str]]
    """The agents of each task queue."""

    def queue_of(self, agent: str, usual: str) -> str:
        serving = sorted(queue for queue, names in self.queues.items() if agent in names)
        return serving[0] if serving and usual not in serving else usual


def read(tx: Transaction) -> Inventory:
    is_open = replies.c.ended_at.is_(None)
    waits = select(calls.c.root_reply, calls.c.waits_for).join_from(
        replies, calls, calls.c.reply_id == replies.c.id
    )
    waiting = tx.execute(waits.where(is_open, calls.c.waits_for.is_not(None))).all()
    statuses = {id: "sleeping" for id, kind in waiting if kind in (WaitKind.SLEEP, WaitKind.POLL)}
    statuses |= {id: "parked" for id, kind in waiting if kind in FOR_A_PERSON}
    columns = replies.c["id", "session_id", "agent", "run_id", "created_at", "root_id"]
    rows = tx.execute(select(*columns).where(is_open).order_by(replies.c.created_at)).all()
    messages = select(pending_messages).where(pending_messages.c.state == "queued")
    queued = tx.execute(messages.order_by(pending_messages.c.position)).all()
    is_unfinished = (items.c.batch_id == batches.c.id) & items.c.state.in_(UNENDED)
    unfinished = select(batches).where(select(items.c.position).where(is_unfinished).exists())
    queues: dict[str, set[str]] = {}
    for queue, name in tx.execute(select(agents.c.task_queue, agents.c.name)):
        queues.setdefault(queue, set()).add(name)
    return Inventory(
        [OpenReply(*row, status=statuses.get(row.id, "running")) for row in rows],  # type: ignore[misc]
        each_sound(lambda row: (row.session_id, row.reply_id, decode(row.start)), queued),
        {row.id: row.task_queue for row in tx.execute(unfinished)},
        schedules.every(tx),
        queues,
    )


def batches_before(tx: Transaction, ids: Iterable[str], moment: float) -> list[str]:
    these = select(batches.c.id).where(IsAmong.these(batches.c.id, ids))
    return sorted(tx.execute(these.where(batches.c.created_at < moment)).scalars())


def unfinished_items(tx: Transaction, batch_id: str) -> list[str]:
    """Return the sessions of a batch's unfinished items, in the order in which they start."""
    these = select(items.c.session_id).where(in_state(batch_id, *UNENDED))
    return list(tx.execute(these.order_by(items.c.position)).scalars())


def restart_batch(tx: Transaction, batch_id: str, task_queue: str) -> None:
    """An item's run may have been lost before it opened. Starting one that has does nothing."""
    batch_items.lock(tx, batch_id)
    tx.execute(update(items).where(in_state(batch_id, State.RUNNING)).values(state=State.STARTING))
    outbox.remind(tx, Destination.BATCH, batch_id, task_queue)


def note_run(tx: Transaction, reply_id: str, run_id: str) -> None:
    tx.reply(reply_id).run_id = run_id


def ends_of_runs(tx: Transaction, sessions: Iterable[str]) -> dict[str, bool]:
    """Whether each reply of some sessions has ended, by the id of its first run."""
    these = select(*replies.c["run_id", "ended_at"])
    rows = tx.execute(these.where(IsAmong.these(replies.c.session_id, sessions)))
    return {run_id: ended_at is not None for run_id, ended_at in rows}
