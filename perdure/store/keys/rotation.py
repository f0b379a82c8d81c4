"""Encrypting all of a live store with its current key.

Each value says which key it has, so a rotation keeps no progress of its own, and may be killed at
any point. Its transactions are short, and pass over a row that a reply has locked. It is over once
a whole pass has found nothing to do.
"""

import asyncio
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from sqlalchemy import ColumnElement, Table, and_, delete, func, insert, or_, select, tuple_, update

from perdure.store import Store, outbox, schema
from perdure.store.keys.guard import SETTLING_SECONDS, Guard
from perdure.store.keys.seam import as_stored
from perdure.store.keys.vault import KEYED, KeyState, Vault, beginnings
from perdure.store.ledger import postings
from perdure.store.outbox import Destination, OutboxEntry
from perdure.store.replies import requests
from perdure.store.schema.columns import Content, Digest, Name, Tokens, place_of, spell_place
from perdure.store.schema.json_text import Refused
from perdure.store.transaction import Transaction
from perdure.store.workers import agent_registry

_ROWS_AT_ONCE, _CHARACTERS_AT_ONCE = 200, 2_000_000
_RowId = tuple[Any, ...]


@dataclass
class Rotated:
    rows: int = 0
    refused: set[str] = field(default_factory=set)
    """The places of the values that cannot be decrypted. They are left as they are."""


async def rotate(store: Store, on_progress: Callable[[str, int], None]) -> tuple[KeyState, Rotated]:
    """Returns the record of keys as it stood throughout."""
    assert store.vault is not None
    store, done = store.bulk.with_timeout(60), Rotated()
    # A text and its uses must get their new name together, which the texts' turn sees to.
    tables = sorted(schema.metadata.tables.values(), key=lambda table: table is schema.text_uses)
    while True:
        state = await store.read(_state, store.guard)
        await asyncio.sleep(max(state.since + SETTLING_SECONDS - store.now(), 0))
        left = await store.write(_rename_reminders)
        for table in filter(_marked, tables):
            before = done.rows
            left += await _rotate_table(store, table, done)
            if done.rows > before:
                on_progress(table.name, done.rows - before)
        if not left and state == await store.read(_state, store.guard):
            return state, done


async def retire(store: Store, state: KeyState, *, old_keys: bool) -> KeyState:
    """After a rotation, refuse clear text, and with `old_keys` stop asking for those."""

    def save(tx: Transaction) -> KeyState:
        now = store.guard.locked(tx.connection)
        assert now is not None
        if now.in_use != state.in_use:  # a newer key has come, whose own rotation does this
            return now
        if old_keys:
            now = now.but(in_use=now.in_use[:1], retired=(*now.in_use[1:], *now.retired))
        return store.guard.save(tx.connection, now.but(has_clear_text=False))

    if state.has_clear_text:
        await asyncio.sleep(SETTLING_SECONDS)  # a read that began earlier still sees clear text
    await store.write_durably(save)
    return await store.read(_state, store.guard)


def open_work(tx: Transaction) -> tuple[set[str], set[str]]:
    """The sessions that have an open reply, and the task queues that workers have served."""
    replies = schema.replies
    sessions = tx.execute(select(replies.c.session_id).where(replies.c.ended_at.is_(None)))
    return set(sessions.scalars()), agent_registry.task_queues(tx)


def _state(tx: Transaction, guard: Guard) -> KeyState:
    guard.check(tx.connection, at_once=True)
    assert guard.vault is not None
    return guard.vault.state


async def _rotate_table(store: Store, table: Table, done: Rotated) -> int:
    """Returns how many rows it has changed or passed over."""
    after, left = None, 0
    while ids := await store.read(_outdated, table, after):
        began = time.monotonic()
        taken, changed, refused = await store.write(_rotate_rows, table, ids)
        done.rows += changed
        done.refused.update(refused)
        after, left = ids[taken - 1], left + taken - len(refused)
        await asyncio.sleep(time.monotonic() - began)  # replies get SQLite's lock meanwhile
    return left


def _marked(table: Table) -> list[Any]:
    return [column for column in table.c if isinstance(column.type, Content | Digest)]


def _is_outdated(vault: Vault, table: Table) -> ColumnElement[bool]:
    def is_outdated(column: Any) -> ColumnElement[bool]:
        raw = as_stored(table).c[column.name]
        if isinstance(column.type, Tokens):
            return or_(*map(raw.like, ("p%", "q%", "% p%", "% q%")))
        good = [KEYED] if isinstance(column.type, Digest) else beginnings(vault.current)
        return and_(*(func.substr(raw, 1, len(one)) != one for one in good))

    return or_(*map(is_outdated, _marked(table)))


def _outdated(tx: Transaction, table: Table, after: _RowId | None) -> list[_RowId]:
    assert tx.vault is not None
    key = [as_stored(table).c[column.name] for column in table.primary_key]
    these = select(*key).where(_is_outdated(tx.vault, table)).order_by(*key).limit(_ROWS_AT_ONCE)
    return list(map(tuple, tx.execute(these.where(tuple_(*key) > after) if after else these)))


def _rotate_rows(
    tx: Transaction, table: Table, ids: Sequence[_RowId]
) -> tuple[int, int, list[str]]:
    """How many of the rows it got to, how many it changed, and a place for each that it refused."""
    assert tx.vault is not None
    raw, room = as_stored(table), _CHARACTERS_AT_ONCE
    taken, changed, refused = 0, 0, []
    if table in (schema.texts, schema.text_uses):
        requests.lock_texts(tx)
    for id in ids:
        if room < 0:
            break
        taken += 1
        this = select(raw).where(_is_row(table, id), _is_outdated(tx.vault, table))
        if not (row := tx.execute(this.with_for_update(skip_locked=True)).mappings().first()):
            continue
        new, damage = _encrypted(tx.vault, table, dict(row))
        room -= sum(map(len, new.values()))
        refused += damage[:1]
        if new:
            _replace(tx, table, dict(row), new)
            changed += 1
    return taken, changed, refused


def _encrypted(vault: Vault, table: Table, row: dict[str, Any]) -> tuple[dict[str, str], list[str]]:
    """The new values of a row's marked columns, and the places of those that are refused."""

    def place(column: Any, values: dict[str, Any]) -> str:
        return spell_place(table.name, column.name, [values[one] for one in place_of(table)])

    new, damage = {}, []
    # A name or a digest may be part of the place, so those come first.
    for column in sorted(_marked(table), key=lambda column: type(column.type) is Content):
        if (stored := row[column.name]) is None:
            continue
        if isinstance(column.type, Tokens):
            new[column.name] = " ".join(map(vault.token, stored.split()))
        elif isinstance(column.type, Digest):
            new[column.name] = vault.digest(stored)
        else:
            is_name = isinstance(column.type, Name)
            text = (vault.open_name if is_name else vault.open)(stored, place(column, row))
            if isinstance(text, Refused):
                damage.append(text.place)
            elif is_name:
                new[column.name] = vault.seal_name(text)
            else:
                new[column.name] = vault.seal(text, place(column, row | new))
    return new, damage


def _replace(tx: Transaction, table: Table, row: dict[str, Any], new: dict[str, str]) -> None:
    raw = as_stored(table)
    old_id, new_id = (tuple(one[c.name] for c in table.primary_key) for one in (row, row | new))
    this = _is_row(table, old_id)
    if table is schema.words and tx.connection.dialect.name == "sqlite":
        tx.execute(delete(raw).where(this))  # its index follows no update
        tx.execute(insert(raw), row | new)
    elif new_id != old_id and tx.execute(select(1).where(_is_row(table, new_id))).first():
        tx.execute(delete(raw).where(this))  # it has been written again since there were keys
    else:
        tx.execute(update(raw).where(this), new)
    if table is schema.texts and new_id != old_id:
        uses = as_stored(schema.text_uses)
        for use in tx.execute(select(uses).where(uses.c.name == row["name"])).mappings().all():
            _replace(tx, schema.text_uses, dict(use), {"name": new["name"]})


def _is_row(table: Table, id: _RowId) -> ColumnElement[bool]:
    columns = (as_stored(table).c[column.name] for column in table.primary_key)
    return and_(*(column == value for column, value in zip(columns, id, strict=True)))


def _rename_reminders(tx: Transaction) -> int:
    """The outbox names a business key that calls wait for by its digest."""
    to, key = schema.outbox.c["destination", "session_id"]
    these = select(schema.outbox.c.id, key).where(to == Destination.KEY.value)
    rows = tx.execute(these.where(~key.startswith(KEYED))).all()
    for id, digest in rows:
        outbox.finish(tx, [OutboxEntry(id, Destination.KEY, digest, "")])
        postings.remind_of_key(tx, digest)
    return len(rows)
