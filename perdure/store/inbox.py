"""Messages sent to a busy session: those that steer its reply, and those queued for the next."""

from typing import Literal

from sqlalchemy import ColumnElement, bindparam, select, update

from perdure.core.events import UserMessage
from perdure.core.messages import Msg
from perdure.core.record import Json, Record, new_id
from perdure.store import parcels
from perdure.store.prepared import Prepared
from perdure.store.schema import decode, encode, inbox
from perdure.store.transaction import Ledger, Transaction

_IN_SESSION = inbox.c.session_id == bindparam("session")
_NEXT = Prepared(
    select(inbox.c.reply_id, inbox.c.start)
    .where(_IN_SESSION, inbox.c.state == "queued")
    .order_by(inbox.c.position)
    .limit(1)
)
_DESTINATION = Prepared(select(inbox.c.reply_id).where(_IN_SESSION, inbox.c.id == bindparam("id")))


class Contents(Record):
    """What a reply starts from, or is steered by."""

    messages: list[Msg]
    metadata: Json
    withdrawn: bool = False
    """Whether its reply was interrupted while still queued."""


def post(
    tx: Transaction,
    session: str,
    id: str,
    state: Literal["steering", "queued"],
    reply_id: str,
    start: Json,
    contents: Contents,
) -> bool:
    """File a message, unless the session has had one with this id."""
    parcel = new_id()
    row = {"state": state, "reply_id": reply_id, "start": encode(start | {"parcel": parcel})}
    if is_new := tx.insert_if_new(inbox, session_id=session, id=id, **row):
        parcels.put(tx, session, parcel, contents.dump())
    return is_new


def steer(tx: Transaction, ledger: Ledger, id: str, start: Json, contents: Contents) -> None:
    """File a message for the model's next step, or for the next reply if this one has ended."""
    if ledger.ended_at is not None:
        post(tx, ledger.session, id, "queued", new_id(), start, contents)
    elif post(tx, ledger.session, id, "steering", ledger.id, start, contents):
        ledger.books.received += 1


def absorb(tx: Transaction, ledger: Ledger) -> None:
    """Move the steering messages into the transcript."""
    if ledger.books.absorbed == ledger.books.received:
        return
    unread = select(inbox.c.id, inbox.c.start).where(_steering(ledger)).order_by(inbox.c.position)
    for id, start in tx.execute(unread).all():
        parcel = decode(start)["parcel"]
        messages = Contents.model_validate(parcels.get(tx, ledger.session, parcel)).messages
        parcels.discard(tx, ledger.session, parcel)
        ledger.add_messages(messages)
        ledger.emit(UserMessage(message_id=id, messages=messages))
    tx.execute(update(inbox).where(_steering(ledger)).values(state="taken"))
    ledger.books.absorbed = ledger.books.received


def requeue(tx: Transaction, ledger: Ledger) -> None:
    """The reply is ending, so each message that it did not get to starts one of its own."""
    if ledger.books.absorbed == ledger.books.received:
        return
    for position in tx.execute(select(inbox.c.position).where(_steering(ledger))).scalars().all():
        this = update(inbox).where(inbox.c.position == position)
        tx.execute(this.values(state="queued", reply_id=new_id()))


def dequeue(tx: Transaction, session: str, reply_id: str) -> None:
    tx.execute(update(inbox).where(_queued(session, reply_id)).values(state="taken"))


def withdraw(tx: Transaction, session: str, reply_id: str) -> bool:
    """If a reply is still queued, have it end as soon as it starts."""
    this = select(inbox.c.start).where(_queued(session, reply_id)).with_for_update()
    if start := tx.execute(this).scalar():
        parcel = decode(start)["parcel"]
        contents = parcels.get(tx, session, parcel) | {"withdrawn": True}
        parcels.discard(tx, session, parcel)
        parcels.put(tx, session, parcel, contents)
    return bool(start)


def next_queued(tx: Transaction, session: str) -> Json | None:
    """The workflow input for the oldest queued message."""
    rows = _NEXT.rows(tx.connection, session=session)
    return next((decode(start) | {"reply_id": reply_id} for reply_id, start in rows), None)


def is_queued(tx: Transaction, session: str, reply_id: str) -> bool:
    return tx.execute(select(inbox.c.id).where(_queued(session, reply_id))).first() is not None


def destination(tx: Transaction, session: str, id: str) -> str | None:
    """The reply that reads, or will read, a message."""
    reply_id: str | None = _DESTINATION.value(tx.connection, session=session, id=id)
    return reply_id


def _queued(session: str, reply_id: str) -> ColumnElement[bool]:
    is_queued = (inbox.c.session_id == session) & (inbox.c.state == "queued")
    return is_queued & (inbox.c.reply_id == reply_id)


def _steering(ledger: Ledger) -> ColumnElement[bool]:
    return (inbox.c.session_id == ledger.session) & (inbox.c.state == "steering")
