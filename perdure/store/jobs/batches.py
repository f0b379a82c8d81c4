"""Batches as their senders see them: storing one, reading it, and asking to stop or retry it."""

from collections.abc import Mapping, Sequence
from typing import Any

from sqlalchemy import ColumnElement, Row, case, delete, func, insert, select, update

from perdure.core.base_record import Json
from perdure.core.costs import Cost, total_cost
from perdure.core.errors import InputRefused
from perdure.core.records.batch_records import (
    BatchInfo,
    BatchItem,
    BatchProgress,
    ItemStatus,
    flaw_of,
)
from perdure.core.records.lists import Page, Query
from perdure.core.records.results import FinishedReason, Result
from perdure.store import changes, outbox
from perdure.store.engine.prepared_statements import IsAmong
from perdure.store.jobs import batch_items, job_waits
from perdure.store.jobs.batch_items import UNDER_WAY, State, in_state
from perdure.store.keys.damage import all_sound, each_sound
from perdure.store.outbox import Destination
from perdure.store.reads import filters, listings, pages
from perdure.store.reads.pages import Sorted
from perdure.store.schema import batch_items as items
from perdure.store.schema import batches, blobs, decode, encode, load, replies, sessions
from perdure.store.transaction import Transaction

_IS_PARKED = filters.has_waiting_call(items.c.session_id)
_STATUS = case(
    (items.c.state.not_in(UNDER_WAY), items.c.state), (_IS_PARKED, "parked"), else_="running"
)


def create(
    tx: Transaction, info: BatchInfo, task_queue: str, inputs: Sequence[list[Json]], digest: str
) -> bool:
    """Store a batch. Return False if its id belongs to one with another agent or other inputs."""
    row = {"task_queue": task_queue, "created_at": info.created_at.timestamp(), "digest": digest}
    body = {"owner": info.owner, "labels": encode(info.labels), "body": encode(info.dump())}
    if not tx.insert_if_new(batches, id=info.id, **row, **body):
        known = tx.execute(select(batches).where(batches.c.id == info.id)).one()
        if info.owner not in (None, known.owner):
            raise InputRefused(
                f"Batch {info.id!r} does not belong to {info.owner!r}. Use another id.",
                code="wrong_owner",
            )
        _set_going(tx, info.id)
        return bool(known.digest == digest)
    _set_going(tx, info.id)
    if ids := batch_items.new_sessions(len(inputs)):
        tx.execute(
            insert(items).values(batch_id=info.id, state=State.QUEUED, attempt=0),
            [{"position": index, "session_id": id} for index, id in enumerate(ids)],
        )
        tx.execute(
            insert(blobs).values(id=batch_items.INPUT),
            [
                {"session_id": id, "body": encode(messages)}
                for id, messages in zip(ids, inputs, strict=True)
            ],
        )
    return True


def find(tx: Transaction, id: str) -> tuple[BatchInfo, str] | None:
    """A batch without its progress, and its task queue."""
    row = tx.execute(select(batches).where(batches.c.id == id)).first()
    return (load(BatchInfo, row.body), row.task_queue) if row else None


def task_queue_of(tx: Transaction, id: str) -> str | None:
    """None if there is no such batch."""
    return tx.execute(select(batches.c.task_queue).where(batches.c.id == id)).scalar()


def newest_first(tx: Transaction, query: Query) -> Page[BatchInfo]:
    these = Sorted(filters.jobs(tx, batches, query), (batches.c.created_at, batches.c.id))
    page = pages.read(tx, "batches", query, these, latest_first=True)
    found = each_sound(lambda row: load(BatchInfo, row.body), page)
    return page.holding(info.but(progress=progress(tx, info.id)) for info in found)


def progress(tx: Transaction, id: str) -> BatchProgress:
    spent = items.c["cost", "unpriced_calls"]
    each = select(_STATUS.label("status"), *spent).where(items.c.batch_id == id).subquery()
    sums = select(each.c.status, func.count(), *(func.sum(each.c[one.name]) for one in spent))
    rows = tx.execute(sums.group_by(each.c.status)).all()
    counts = {status: count for status, count, *_ in rows}
    cost = total_cost(Cost(cost, unpriced) for *_, cost, unpriced in rows)
    return BatchProgress(total=sum(counts.values()), **counts | waits(tx, id) | cost._asdict())


def waits(tx: Transaction, id: str) -> Json:
    return _count_waits(tx, items.c.batch_id, items.c.batch_id == id).get(id, {})


def list_items(
    tx: Transaction, id: str, status: ItemStatus | None, query: Query
) -> Page[BatchItem]:
    these = (
        select(*items.c["position", "session_id", "reply_id", "cost"], replies.c.result)
        .add_columns(_STATUS.label("status"), sessions.c.title, items.c.unpriced_calls)
        .outerjoin_from(items, replies, replies.c.id == items.c.reply_id)
        .outerjoin(sessions, sessions.c.id == items.c.session_id)
        .where(items.c.batch_id == id)
    )
    these = these.where(_STATUS.in_([status])) if status else these
    rows = pages.read(tx, "items", query, Sorted(these, (items.c.position,)))
    if not (page := rows.holding(each_sound(_item, rows))):
        return page
    is_on_page = (items.c.batch_id == id) & items.c.position.between(page[0].index, page[-1].index)
    found = _count_waits(tx, items.c.position, is_on_page)
    titles, pauses = _titles_to_come(tx, page), _suspensions(tx, page)
    return page.holding(
        item.but(
            title=item.title or titles.get(item.session),
            **found.get(item.index, {}) | pauses.get(item.session, {}),
        )
        for item in page
    )


def retry_failed(tx: Transaction, id: str) -> int:
    batch_items.lock(tx, id)
    again = {"state": State.QUEUED, "attempt": items.c.attempt + 1, "reply_id": None}
    _set_going(tx, id)
    return tx.execute(update(items).where(in_state(id, State.FAILED)).values(again)).rowcount


def cancel(tx: Transaction, id: str) -> None:
    batch_items.lock(tx, id)
    tx.execute(update(items).where(in_state(id, State.QUEUED)).values(state=State.FAILED))
    tx.execute(update(items).where(in_state(id, *UNDER_WAY)).values(must_stop=True))
    _set_going(tx, id)


def remove(tx: Transaction, id: str) -> None:
    batch_items.lock(tx, id)
    if not batch_items.is_done(tx, id):
        raise InputRefused(
            f"Batch {id!r} has items that have not ended. Wait for them, or cancel it.",
            code="batch_busy",
        )
    its = select(items.c.session_id).where(items.c.batch_id == id)
    tx.execute(delete(blobs).where(blobs.c.session_id.in_(its), blobs.c.id == batch_items.INPUT))
    tx.execute(delete(items).where(items.c.batch_id == id))
    tx.execute(delete(batches).where(batches.c.id == id))


def _titles_to_come(tx: Transaction, page: Sequence[BatchItem]) -> dict[str, str | None]:
    """An item that has not begun has no session yet, and so no title."""
    lacking = IsAmong.these(blobs.c.session_id, (item.session for item in page if not item.title))
    inputs = select(*blobs.c["session_id", "body"]).where(lacking, blobs.c.id == batch_items.INPUT)
    rows = tx.execute(inputs)
    return dict(each_sound(lambda row: (row[0], batch_items.title_of(decode(row[1]))), rows))


def _suspensions(tx: Transaction, page: Sequence[BatchItem]) -> dict[str, Json]:
    parked = IsAmong.these(sessions.c.id, (one.session for one in page if one.status == "parked"))
    ids = tx.execute(select(sessions.c.reply_id).where(parked)).scalars().all()
    stored = all_sound(tx.peek_replies, ids)
    found = listings.suspensions(tx, stored)
    return {reply.session: found.get(reply.id, {}) for reply in stored}


def _count_waits(
    tx: Transaction, key: ColumnElement[Any], only: ColumnElement[bool]
) -> Mapping[Any, Json]:
    return job_waits.count(tx, items.c.session_id, key, only, items.c.state.in_(UNDER_WAY))


def _set_going(tx: Transaction, id: str) -> None:
    if task_queue := task_queue_of(tx, id):
        outbox.remind(tx, Destination.BATCH, id, task_queue)
        tx.changed(changes.ITEMS)


def _item(row: Row[Any]) -> BatchItem:
    item = BatchItem(
        index=row.position,
        session=row.session_id,
        title=row.title,
        status=row.status,
        cost=row.cost,
        unpriced_calls=row.unpriced_calls,
    )
    if item.status not in ("completed", "failed"):
        return item
    result = load(Result, row.result) if row.result else _stand_in(row)
    failure = flaw_of(result) or result.error or result.text
    return item.but(result=result, failure=failure if item.status == "failed" else None)


def _stand_in(row: Row[Any]) -> Result:
    """Make up a result for an item that has ended, and has no reply to show for it."""
    is_completed = row.status == "completed"
    return Result(
        reply_id=row.reply_id or "",
        session_id=row.session_id,
        finished_reason=FinishedReason.COMPLETED if is_completed else FinishedReason.INTERRUPTED,
        text="Its session has been deleted." if row.reply_id else "It was stopped in the queue.",
    )
