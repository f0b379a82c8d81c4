"""Stores that are created at the same moment."""

import asyncio

from perdure.store import Store


async def test_one_process_can_create_several_stores_at_once(tmp_path):
    addresses = [f"sqlite:///{tmp_path}/{number}.db" for number in range(8)]

    stores = await asyncio.gather(*map(Store.open, addresses))

    await asyncio.gather(*(store.close() for store in stores))
    assert len({store.id for store in stores}) == len(addresses)
