"""The notifications that middleware has yet to get, and which worker is delivering each."""

import random
import time
from collections.abc import Sequence
from dataclasses import dataclass

from sqlalchemy import ColumnElement, delete, exists, select, update

from perdure.store.documents import Notification
from perdure.store.schema import decode, encode, notifications, workers
from perdure.store.transaction import Transaction

_HAS_LIVE_WORKER = exists().where(
    workers.c.id == notifications.c.worker_id, workers.c.lost_at.is_(None)
)
# After this many unfinished runs, a notification is not taken over at once from a lost worker.
_SUSPECT_RUNS = 3


@dataclass(frozen=True)
class Delivery:
    id: str
    reply_id: str
    notification: Notification


def any_due(tx: Transaction, task_queue: str) -> bool:
    return any(
        tx.execute(select(notifications.c.id).where(due).limit(1)).first()
        for due in _due(task_queue)
    )


def take(
    tx: Transaction, task_queue: str, worker_id: str, limit: int, seconds: float
) -> list[Delivery]:
    """Give a worker some that are due, for so many seconds or until it is lost."""
    taken: list[Delivery] = []
    for due in _due(task_queue):
        these = select(*notifications.c["id", "reply_id", "body"]).where(due)
        these = these.order_by(notifications.c.due_at).limit(limit - len(taken))
        for id, reply_id, body in tx.execute(these.with_for_update(skip_locked=True)).all():
            stored = Notification.model_validate(decode(body))
            stored = stored.but(unfinished_runs=stored.unfinished_runs + 1)
            taken.append(delivery := Delivery(id, reply_id, stored))
            if stored.unfinished_runs < _SUSPECT_RUNS:
                _save(tx, delivery, seconds, worker_id)
            else:  # those that only shared a worker with the culprit come due at other times
                _save(tx, delivery, seconds * random.uniform(1, 2))
    return taken


def finish(tx: Transaction, id: str) -> None:
    tx.execute(delete(notifications).where(notifications.c.id == id))


def postpone(tx: Transaction, delivery: Delivery, seconds: float) -> None:
    _save(tx, delivery, seconds)


def _due(task_queue: str) -> Sequence[ColumnElement[bool]]:
    """Two conditions, since each has an index of its own."""
    is_ours = notifications.c.task_queue == task_queue
    is_abandoned = notifications.c.worker_id.is_not(None) & ~_HAS_LIVE_WORKER
    return is_ours & is_abandoned, is_ours & (notifications.c.due_at <= time.time())


def _save(tx: Transaction, delivery: Delivery, wait: float, worker_id: str | None = None) -> None:
    this = update(notifications).where(notifications.c.id == delivery.id)
    body = encode(delivery.notification.dump())
    tx.execute(this.values(due_at=time.time() + wait, worker_id=worker_id, body=body))
