"""Values that travel through the store, because they are too large for Temporal."""

from collections.abc import Mapping
from typing import Any

from sqlalchemy import bindparam, delete, select

from perdure.store.records import lost
from perdure.store.schema import decode, encode, parcels
from perdure.store.transaction import Transaction

_IS_PARCEL = (parcels.c.session_id == bindparam("session")) & (parcels.c.id == bindparam("parcel"))
_GET = select(parcels.c.body).where(_IS_PARCEL)
_DISCARD = delete(parcels).where(_IS_PARCEL)


def put(tx: Transaction, session: str, parcel: str, value: Any) -> None:
    tx.insert_if_new(parcels, session_id=session, id=parcel, body=encode(value))


def find(tx: Transaction, session: str, parcel: str) -> Any:
    body = tx.execute(_GET, {"session": session, "parcel": parcel}).scalar()
    return body and decode(body)


def get(tx: Transaction, session: str, parcel: str) -> Any:
    if (value := find(tx, session, parcel)) is None:
        raise lost("an input that was passed through it")
    return value


def discard(tx: Transaction, session: str, parcel: str) -> None:
    tx.execute(_DISCARD, {"session": session, "parcel": parcel})


def offload(tx: Transaction, reply_id: str, parts: Mapping[str, Any]) -> None:
    """Keep what no longer fits the context, and note that the session has such things."""
    session = tx.open_ledger(reply_id).session
    for parcel, value in parts.items():
        put(tx, session, parcel, value)
    tx.remember(session, tx.memory(session).but(has_offloads=True))
