"""What each schedule sends, and how its last firing went. Temporal keeps the time."""

from datetime import datetime

from sqlalchemy import delete, select, update

from perdure.core.base_record import Json, Record
from perdure.core.errors import InputRefused
from perdure.core.schedules import ScheduleInfo
from perdure.core.session_details import SessionDetails, has_labels
from perdure.store import labelled_pages, listings, sessions
from perdure.store.labelled_pages import Page
from perdure.store.schema import decode, encode, schedules
from perdure.store.transaction import Transaction


class ScheduledInput(Record):
    messages: list[Json]
    session_labels: dict[str, str]
    """Those of the schedule's labels that its session had when it was scheduled."""


def save(tx: Transaction, info: ScheduleInfo, messages: list[Json]) -> ScheduleInfo:
    """Add a schedule, or replace all of it but its owner and the record of its last firing."""
    if old := _locked(tx, info.id):
        if info.owner not in (None, old.owner):
            raise InputRefused(
                f"Schedule {info.id!r} does not belong to {info.owner!r}. Use another id.",
                code="wrong_owner",
            )
        kept = ("owner", "last_at", "last_session", "last_error")
        info = info.but(**{name: getattr(old, name) for name in kept})
    has = _session_labels(tx, info, info.session) if info.session else {}
    shared = dict(info.labels.items() & has.items())
    row = {
        "labels": encode(info.labels),
        "body": encode(info.dump()),
        "input": encode(ScheduledInput(messages=messages, session_labels=shared).dump()),
    }
    if not tx.insert_if_new(schedules, id=info.id, **row):
        tx.execute(update(schedules).where(schedules.c.id == info.id).values(row))
    return info


def find(tx: Transaction, id: str) -> ScheduleInfo | None:
    body = tx.execute(select(schedules.c.body).where(schedules.c.id == id)).scalar()
    return ScheduleInfo.model_validate(decode(body)) if body else None


def by_id(tx: Transaction, page: Page) -> list[ScheduleInfo]:
    return labelled_pages.read(tx, schedules, ScheduleInfo, page, [schedules.c.id])


def remove(tx: Transaction, id: str) -> bool:
    return bool(tx.execute(delete(schedules).where(schedules.c.id == id)).rowcount)


def prepare_firing(
    tx: Transaction, id: str, new_session: str
) -> tuple[ScheduleInfo, list[Json]] | None:
    """What to send, once its session is there. None if the schedule has been removed."""
    if (row := tx.execute(select(schedules).where(schedules.c.id == id)).first()) is None:
        return None
    info = ScheduleInfo.model_validate(decode(row.body))
    scheduled = ScheduledInput.model_validate(decode(row.input))
    # The session may have been deleted since, and its id be taken by another tenant.
    has = _session_labels(tx, info, info.session or new_session)
    if not has_labels(has, scheduled.session_labels):
        raise InputRefused(
            f"Session {info.session!r} has lost labels that it had when it was scheduled. "
            "Schedule it again if it is still the right one."
        )
    return info, scheduled.messages


def note_firing(
    tx: Transaction, id: str, at: datetime, session: str | None, error: str | None
) -> None:
    if (info := _locked(tx, id)) and (info.last_at or at) <= at:
        body = encode(info.but(last_at=at, last_session=session, last_error=error).dump())
        tx.execute(update(schedules).where(schedules.c.id == id).values(body=body))


def _locked(tx: Transaction, id: str) -> ScheduleInfo | None:
    tx.lock_session(f"perdure-schedule-{id}")
    return find(tx, id)


def _session_labels(tx: Transaction, info: ScheduleInfo, session: str) -> dict[str, str]:
    """Makes the session if it is new, and refuses one that is somebody else's."""
    details = SessionDetails(owner=info.owner, labels=info.labels)
    sessions.ensure(tx, session, details, agent=info.agent)
    if (found := listings.session(tx, session)).root:
        raise InputRefused(f"That is a sub-agent's. Schedule on {found.root!r}.", code="sub_agent")
    return found.labels
