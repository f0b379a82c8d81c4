"""A value that cannot be decrypted must not keep its owner from being erased."""

import uuid

import pytest
from sqlalchemy import update

from perdure.store import schema
from perdure.store.keys.seam import as_stored
from perdure.store.schema.columns import content_of
from tests.erasure import life
from tests.keys.conftest import key, use_keys  # noqa: F401
from tests.support.common import both_stores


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
