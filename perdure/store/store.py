"""The store's asynchronous face: transactions that wait out an outage, and live events."""

import asyncio
import copy
import time
from collections.abc import Callable
from typing import Concatenate, ParamSpec, Self, TypeVar

from sqlalchemy import Connection

from perdure.core.errors import StoreUnavailable
from perdure.core.record import Json
from perdure.log import log
from perdure.store.database import Access, Database, open_database
from perdure.store.feed import Feed
from perdure.store.migrate import migrate, store_id
from perdure.store.transaction import Transaction

P = ParamSpec("P")
T = TypeVar("T")
Work = Callable[Concatenate[Transaction, P], T]


class Store:
    def __init__(self, database: Database) -> None:
        self.id = ""
        self.name = database.name
        self.feed = Feed(database)
        self._database = database
        self._patience = 5.0

    @classmethod
    async def open(cls, address: str) -> Self:
        """Connect, and create or migrate the schema if need be."""
        store = cls(open_database(address))
        try:
            current = await store._persist(store_id, "read")
            store.id = current or await store._persist(migrate, "durable")
        except BaseException:
            await store.close()
            raise
        return store

    async def close(self) -> None:
        await self.feed.close()
        await self._database.close()

    def with_patience(self, seconds: float) -> Self:
        """The same store, but waiting this long for an outage to end before it raises."""
        view = copy.copy(self)
        view._patience = seconds
        return view

    async def read(self, work: Work[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        return await self._transact(lambda tx: work(tx, *args, **kwargs), "read")

    async def write(self, work: Work[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        return await self._transact(lambda tx: work(tx, *args, **kwargs), "write")

    async def write_durably(self, work: Work[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        return await self._transact(lambda tx: work(tx, *args, **kwargs), "durable")

    async def _transact(self, work: Callable[[Transaction], T], access: Access) -> T:
        def transact(connection: Connection) -> tuple[T, dict[str, list[Json]]]:
            tx = Transaction(connection, writes=access != "read")
            result = work(tx)
            if emitted := tx.flush():
                self._database.announce(connection, emitted)
            return result, emitted

        result, emitted = await self._persist(transact, access)
        self.feed.publish(emitted)
        return result

    async def _persist(self, work: Callable[[Connection], T], access: Access) -> T:
        started, delay, warn_at = time.monotonic(), 0.01, 2.0
        while True:
            try:
                return await self._database.run(work, access)
            except StoreUnavailable as error:
                waited = time.monotonic() - started
                if waited >= self._patience:
                    raise
                if waited >= warn_at:
                    log().warning(f"{error} Waiting for it.")
                    warn_at = waited + 30
            await asyncio.sleep(delay)
            delay = min(delay * 2, 1.0)
