"""The runs that must be told that the store has moved a call of theirs on.

A message can end a sleep, and a host's return lets its calls go on. Whoever stores such a change
then signals the run, but may die in between, and the run would stay parked. So the change is
committed with a wakeup, which is deleted once the signal is sent. Workers send those that are left.
"""

import time
from collections.abc import Iterable
from typing import NamedTuple

from sqlalchemy import bindparam, delete, select

from perdure.core.base_record import new_id
from perdure.store.prepared_statements import Prepared
from perdure.store.schema import wakeups
from perdure.store.transaction import Transaction

_OLDER = Prepared(
    select(wakeups.c.id, wakeups.c.session_id)
    .where(wakeups.c.created_at < bindparam("before"))
    .limit(100)
)


class Wakeup(NamedTuple):
    id: str
    session: str


def add(tx: Transaction, sessions: Iterable[str]) -> list[Wakeup]:
    added = [Wakeup(new_id(), session) for session in dict.fromkeys(sessions)]
    for id, session in added:
        tx.insert_if_new(wakeups, id=id, session_id=session, created_at=time.time())
    return added


def older_than(tx: Transaction, seconds: float) -> list[Wakeup]:
    return [Wakeup(*row) for row in _OLDER.rows(tx.connection, before=time.time() - seconds)]


def remove(tx: Transaction, sent: Iterable[Wakeup]) -> None:
    tx.execute(delete(wakeups).where(wakeups.c.id.in_([wakeup.id for wakeup in sent])))
