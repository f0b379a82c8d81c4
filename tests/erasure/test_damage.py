"""A value that cannot be decrypted must not keep its owner from being erased."""

import asyncio
import uuid

import pytest
from sqlalchemy import update

from perdure import tool
from perdure.store import schema
from perdure.store.keys.seam import as_stored
from perdure.store.schema.columns import content_of
from tests.erasure import life
from tests.keys.conftest import key, use_keys  # noqa: F401
from tests.restores.office import obey
from tests.support.common import agent, both_stores, results_of, until


def damage_everything(tx):
    for table in schema.metadata.tables.values():
        for column in content_of(table):
            raw = as_stored(table).c[column.name]
            tx.execute(update(raw.table).where(raw.is_not(None)).values({raw: raw.concat("A")}))


@both_stores
@pytest.mark.timeout(120)
async def test_an_owner_whose_every_value_is_damaged_is_erased(world, key, tmp_path):  # noqa: F811
    name = f"alice{uuid.uuid4().hex[:6]}"
    async with world.serve(life.clerk(tmp_path), grace=0) as client:
        await life.live(client, tmp_path, name, "acme")
    async with world.connect() as client:
        await client._store.write(damage_everything)
        erasure = await client.erase(owner=name)
        assert erasure.is_done
        assert await life.tables_with(client, name) == set()
        assert await life.runs_with(client, name) == set()

    async with world.serve(life.clerk(tmp_path), grace=0) as client:
        for invoice in (f"{name}-1", f"lost-{name}"):
            await (await client.start("clerk", f"pay {invoice}", owner="carol")).wait()
            assert life.paid.count(invoice) == 1


@pytest.mark.parametrize("damaged", ["replies.books", "calls.record"])
@pytest.mark.parametrize("permission", ["allow", "ask"])
async def test_whoever_waits_for_a_damaged_sessions_key_goes_on(world, key, damaged, permission):  # noqa: F811
    """Her call is running or asking. Only if its own record is sound can it be told which."""
    paid = []

    @tool(permission=permission, once="invoice")
    async def wire(invoice: str) -> str:
        paid.append(invoice)
        await asyncio.Event().wait()

    def damage(tx):
        name, _, column = damaged.partition(".")
        raw = as_stored(getattr(schema, name))
        hers = raw.c["session_id" if name == "replies" else "root_session"] == world.session
        tx.execute(update(raw).where(hers).values({column: raw.c[column].concat("A")}))

    async def has_gone_on():
        asks = [call for call in await client.pending(his.session) if not call.awaits_key]
        return asks or await results_of(client, his.session)

    async with world.serve(agent(obey, tools=[wire]), grace=0) as client:
        await client.start("helper", "wire K", session=world.session, owner="alice")
        await until(lambda: client.pending(world.session) if permission == "ask" else paid)
        his = await client.start("helper", "wire K", owner="bob")
        await until(lambda: client.calls(his.session))
        await client._store.write(damage)
        await client.erase(owner="alice")

        is_doubt = (damaged, permission) == ("replies.books", "allow")
        assert len(await client.unsettled()) == is_doubt
        if is_doubt:
            [doubt] = await client.unsettled()
            await client.settle(doubt.session, doubt.id, happened=True)
        await until(has_gone_on)
    assert paid == ["K"] * (permission == "allow")
