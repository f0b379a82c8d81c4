"""What each schedule sends, and how its firings have gone. Temporal keeps the time."""

from collections.abc import Sequence
from functools import partial

from sqlalchemy import delete, select, update

from perdure.core.base_record import Json, Record, moment, new_id
from perdure.core.errors import InputRefused
from perdure.core.firings import MARK_PREFIX, FiringLog, ScheduledReply
from perdure.core.records.lists import Page, Query
from perdure.core.records.schedules import FiredReply, ScheduleInfo
from perdure.core.records.session_details import SessionDetails
from perdure.store.engine.prepared_statements import IsAmong
from perdure.store.jobs import job_waits
from perdure.store.keys.damage import all_sound, each_sound
from perdure.store.reads import filters, listings, pages
from perdure.store.reads.pages import Sorted
from perdure.store.schema import blobs as blob_rows
from perdure.store.schema import decode, encode, load, replies, schedules
from perdure.store.sessions import blobs, sessions
from perdure.store.transaction import Transaction

_KEPT_BY_AN_UPDATE = (
    "owner",
    "last_at",
    "last_session",
    "last_error",
    "skipped",
    "last_skipped_at",
    "last_skip_reason",
)


class ScheduledInput(Record):
    messages: list[Json]
    session_labels: dict[str, str]
    """The schedule's labels that its session had when it was scheduled."""


def save(tx: Transaction, info: ScheduleInfo, messages: list[Json]) -> ScheduleInfo:
    """Add a schedule, or replace all of it but its owner and the record of its firings."""
    if old := locked(tx, info.id):
        if info.owner not in (None, old.owner):
            raise InputRefused(
                f"Schedule {info.id!r} does not belong to {info.owner!r}. Use another id.",
                code="wrong_owner",
            )
        info = info.but(**{name: getattr(old, name) for name in _KEPT_BY_AN_UPDATE})
    log = ensure_log(tx, old) if old else _new_log()
    if old and old.session:
        blobs.discard(tx, old.session, log.mark)
    has = enter_session(tx, info, info.session, log) if info.session else {}
    shared = dict(info.labels.items() & has.items())
    row = {
        "owner": info.owner,
        "labels": encode(info.labels),
        "body": _body(info, log),
        "input": encode(ScheduledInput(messages=messages, session_labels=shared).dump()),
    }
    if not tx.insert_if_new(schedules, id=info.id, **row):
        tx.execute(update(schedules).where(schedules.c.id == info.id).values(row))
    return _described(tx, [info])[0]


def find(tx: Transaction, id: str) -> ScheduleInfo | None:
    """A schedule without its waits and its recent replies."""
    body = _read_body(tx, id)
    return ScheduleInfo.model_validate(body) if body else None


def describe(tx: Transaction, id: str) -> ScheduleInfo | None:
    info = find(tx, id)
    return _described(tx, [info])[0] if info else None


def by_id(tx: Transaction, query: Query) -> Page[ScheduleInfo]:
    these = Sorted(filters.jobs(tx, schedules, query), (schedules.c.id,))
    page = pages.read(tx, "schedules", query, these)
    found = each_sound(lambda row: load(ScheduleInfo, row.body), page)
    return page.holding(all_sound(partial(_described, tx), found))


def every(tx: Transaction) -> list[ScheduleInfo]:
    return each_sound(partial(load, ScheduleInfo), tx.execute(select(schedules.c.body)).scalars())


def remove(tx: Transaction, id: str) -> bool:
    """The lock keeps a firing that is being taken from queuing its reply afterwards."""
    _lock(tx, id)
    return bool(tx.execute(delete(schedules).where(schedules.c.id == id)).rowcount)


def locked(tx: Transaction, id: str) -> ScheduleInfo | None:
    _lock(tx, id)
    return find(tx, id)


def _lock(tx: Transaction, id: str) -> None:
    tx.lock_session(f"perdure-schedule-{id}")


def input_of(tx: Transaction, id: str) -> ScheduledInput:
    stored = tx.execute(select(schedules.c.input).where(schedules.c.id == id)).scalar_one()
    return load(ScheduledInput, stored)


def log_of(tx: Transaction, id: str) -> FiringLog | None:
    """Return a schedule's log of firings. A schedule from release 0.1 has none."""
    log = _read_body(tx, id).get("log")
    return FiringLog.model_validate(log) if log else None


def ensure_log(tx: Transaction, info: ScheduleInfo) -> FiringLog:
    """A schedule that has no log gets one, from what it shows of its last firing."""
    if log := log_of(tx, info.id):
        return log
    log, session = _new_log(), info.session or info.last_session
    if session and sessions.exists(tx, session):
        blobs.put(tx, session, log.mark, info.id)
        if not info.session:  # a new session has the id of its reply
            log = log.but(last_reply=ScheduledReply(session=session, id=session))
    keep(tx, info, log)
    return log


def keep(tx: Transaction, info: ScheduleInfo, log: FiringLog) -> None:
    tx.execute(update(schedules).where(schedules.c.id == info.id).values(body=_body(info, log)))


def enter_session(
    tx: Transaction, info: ScheduleInfo, session: str, log: FiringLog
) -> dict[str, str]:
    """Mark a session as the schedule's, and return its labels.

    It is made if it is new, and refused if it is somebody else's.
    """
    details = SessionDetails(owner=info.owner, labels=info.labels)
    sessions.ensure(tx, session, details, agent=info.agent)
    if (found := listings.session(tx, session)).root:
        raise InputRefused(f"That is a sub-agent's. Schedule on {found.root!r}.", code="sub_agent")
    blobs.put(tx, session, log.mark, info.id)
    return found.labels


def _described(tx: Transaction, found: Sequence[ScheduleInfo]) -> list[ScheduleInfo]:
    logs = {info.id: log for info in found if (log := log_of(tx, info.id))}
    marks = {id: log.mark for id, log in logs.items()}
    is_mark = blob_rows.c.id.in_(marks.values())
    waits = job_waits.count(tx, blob_rows.c.session_id, blob_rows.c.id, is_mark)
    return [
        info.but(recent=_recent(tx, logs.get(info.id)), **waits.get(marks.get(info.id), {}))
        for info in found
    ]


def _recent(tx: Transaction, log: FiringLog | None) -> list[FiredReply]:
    """A log from before `recent` was kept has only its last reply."""
    ids = [*log.recent, *([log.last_reply.id] if log.last_reply else [])] if log else []
    these = select(*replies.c["id", "session_id", "created_at", "result"])
    these = these.where(IsAmong.these(replies.c.id, ids)).order_by(replies.c.created_at.desc())
    return [
        FiredReply(
            session=session,
            id=id,
            created_at=moment(at),
            finished_reason=result and decode(result)["finished_reason"],
        )
        for id, session, at, result in tx.execute(these)
    ]


def _new_log() -> FiringLog:
    """The mark is random, so a later schedule of the same id has no part in this one's sessions."""
    return FiringLog(mark=MARK_PREFIX + new_id())


def _read_body(tx: Transaction, id: str) -> Json:
    body = tx.execute(select(schedules.c.body).where(schedules.c.id == id)).scalar()
    return decode(body) if body else {}


def _body(info: ScheduleInfo, log: FiringLog) -> str:
    return encode(info.dump() | {"log": log.dump()})
