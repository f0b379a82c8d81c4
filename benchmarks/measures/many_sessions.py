"""Filling a store with many sessions: copies, made in SQL, of three that really ran."""

import asyncio
import json
import random
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from sqlalchemy import (
    Boolean,
    Column,
    Double,
    MetaData,
    Table,
    Text,
    case,
    func,
    insert,
    literal,
    select,
)

from perdure import Agent, Client, Worker, tool
from perdure.models import ModelRequest
from perdure.store import schema
from perdure.store.engine.prepared_statements import driver_of
from perdure.store.schema.columns import Content
from perdure.store.transaction import Transaction
from perdure.testing import ScriptedModel, call

RARE = 20
"""How many sessions have each rare value, in a store of any size."""
LONG, TURNS = "long", 1000
"""A session of so many replies, each with a question, an approved call and an answer."""
# How many run at once depends on the workers, and not on the size of the store.
_RUNNING = 200
_WAITING_SHARE = 0.05
_YEAR = 365 * 86400

_copies = Table(
    "bench_copies",
    MetaData(),
    *(Column(name, Text) for name in ("id", "session", "of", "agent", "owner", "labels", "role")),
    *(Column(name, Text) for name in ("tenant", "plan", "day")),
    Column("hidden", Boolean),
    Column("at", Double),
)


async def fill(client: Client, size: int) -> None:
    has_begun = asyncio.Event()

    @tool
    async def refund(order: str) -> str:
        """Pay an order back."""
        if has_begun.is_set():
            return f"Refunded order {order}."
        has_begun.set()
        return await asyncio.Future()

    def ask_to_refund(request: ModelRequest) -> object:
        """The call's id holds the reply's, so that it changes with that in each copy."""
        return replace(call("refund", order="42"), id=f"call-{id}")

    model = ScriptedModel(ask_to_refund, "It is refunded. " * 20)
    async with Worker(
        client, [Agent("support", model=model, tools=[refund])], grace=0, heartbeat_timeout=600
    ):
        for status in ("running", "waiting", "ended"):
            id = f"{client.task_queue}-{status}"
            reply = await client.start("support", "Refund order 42", session=id, reply_id=id)
            [asking] = (await reply.wait()).pending
            if status != "waiting":
                await reply.confirm(asking.id)
                await (has_begun.wait() if status == "running" else reply.result())
        mix = list(_mix(client.task_queue, size))
        await client._store.bulk.write(_copy, [*mix, *_long_session(mix[0] | {"of": id})])


def _mix(prefix: str, size: int) -> Iterator[dict[str, Any]]:
    """A year of sessions. The newest run, and one in twenty of the rest still waits."""
    chance, began = random.Random(size), time.time() - _YEAR
    rare = {name: chance.sample(range(size), RARE) for name in ("owner", "tenant", "agent", "role")}

    def pick(name: str, number: int, share: float, others: int) -> str:
        if number in rare[name]:
            return "rare"
        return "common" if chance.random() < share else f"{name}-{chance.randrange(others)}"

    for number in range(size):
        is_waiting = chance.random() < _WAITING_SHARE
        status = "running" if size - number <= _RUNNING else "waiting" if is_waiting else "ended"
        labels = {
            "tenant": pick("tenant", number, 0.2, size // 100),
            "plan": "free" if chance.random() < 0.7 else "paid",
        }
        at = began + _YEAR * number / size
        yield labels | {
            "id": (id := f"{chance.getrandbits(128):032x}"),
            "session": id,
            "of": f"{prefix}-{status}",
            "agent": pick("agent", number, 0.6, 10),
            "owner": pick("owner", number, 0.1, size // 5),
            "role": pick("role", number, 0.3, 3),
            "labels": json.dumps(labels, separators=(",", ":")),
            "hidden": chance.random() < 0.02,
            "day": time.strftime("%F", time.gmtime(at)),
            "at": at,
        }


def _long_session(like: dict[str, Any]) -> Iterator[dict[str, Any]]:
    for left in reversed(range(TURNS)):
        id = f"{LONG}-{left}" if left else LONG
        yield like | {"id": id, "session": LONG, "at": like["at"] - left}


def _copy(tx: Transaction, mix: list[dict[str, Any]]) -> None:
    """Events are left out, and every transcript but one, since no list reads them."""
    _copies.create(tx.connection)
    if is_postgres := tx.connection.dialect.name == "postgresql":
        tx.connection.exec_driver_sql("SET LOCAL idle_in_transaction_session_timeout = 0")
        with driver_of(tx.connection).cursor().copy(f"COPY {_copies.name} FROM STDIN") as rows:
            for row in mix:
                rows.write_row([row[column.name] for column in _copies.c])
    else:
        tx.execute(insert(_copies), mix)
    new = _copies.c

    def copy(table: Table, key: str, *where: Any, **changes: Any) -> None:
        def value(column: Column[Any]) -> Any:
            is_text = isinstance(column.type, Text | Content)
            same = func.replace(column, new.of, new.id) if is_text else column
            return changes.get(column.name, same)

        columns = [column for column in table.c if column is not table.autoincrement_column]
        rows = select(*map(value, columns)).join_from(_copies, table, table.c[key] == new.of)
        in_order = rows.where(*where).order_by(new.at, *table.primary_key)
        tx.execute(insert(table).from_select(columns, in_order))

    def if_set(table: Table, name: str) -> dict[str, Any]:
        return {name: case((table.c[name].is_not(None), new.at))}

    replies, calls, is_latest = schema.replies, schema.calls, new.id == new.session
    whose = {"agent": new.agent, "owner": new.owner, "labels": new.labels}
    whose |= {"session_id": new.session, "root_session": new.session}
    copy(schema.sessions, "id", is_latest, updated_at=new.at, hidden=new.hidden, **whose)
    copy(replies, "id", created_at=new.at, **if_set(replies, "ended_at"), **whose)
    copy(calls, "reply_id", answered_by=new.role, **if_set(calls, "waiting_since"), **whose)
    copy(schema.attempts, "reply_id")
    copy(schema.usage, "reply_id", at=new.at, day=new.day, **whose)
    copy(schema.entries, "session_id", new.session == LONG, **whose)
    for name in ("tenant", "plan"):
        rows = select(new.id, literal(name), new[name], new.at).where(is_latest)
        tx.execute(insert(schema.labels).from_select(list(schema.labels.c), rows))
    _copies.drop(tx.connection)
    if is_postgres:  # as autovacuum would
        tx.connection.exec_driver_sql("ANALYZE")
