"""SQLite, for one machine."""

import asyncio
import sqlite3
import threading
from collections.abc import Callable
from contextlib import nullcontext, suppress
from pathlib import Path

from sqlalchemy import URL, Connection
from sqlalchemy.exc import DBAPIError

from perdure.core.errors import ConfigurationError, StoreUnavailable
from perdure.store.database import Access, Database, T


class SQLite(Database):
    """Runs short transactions on the event loop, where they cost less than the hop to a thread.

    Whatever may wait, for a lock or for the disk, still goes to a thread.
    """

    poll_interval = 0.01
    # Only threads checkpoint the write-ahead log, so every so often a write must go there.
    _WRITES_PER_CHECKPOINT = 50
    _TRANSIENT = frozenset(
        getattr(sqlite3, f"SQLITE_{code}")
        for code in ("BUSY", "LOCKED", "FULL", "IOERR", "CANTOPEN", "PROTOCOL", "READONLY")
    )

    def __init__(self, url: URL) -> None:
        if url.database in (None, "", ":memory:"):
            raise ConfigurationError("A SQLite store must be a file. Use sqlite:///PATH.")
        path = Path(str(url.database)).expanduser().absolute()
        with suppress(OSError):  # connecting reports it
            path.parent.mkdir(parents=True, exist_ok=True)
        url = URL.create("sqlite", database=str(path))
        super().__init__(url, f"sqlite:///{path}", writers=1, timeout=2, check_same_thread=False)
        self._turn_to_write = asyncio.Lock()
        self._writes = 0
        self._loop_threads: set[int] = set()

    async def run(self, work: Callable[[Connection], T], access: Access, *, bulk: bool) -> T:
        # Taking turns here spares this process's writers SQLite's own sleep-and-retry.
        async with nullcontext() if access == "read" else self._turn_to_write:
            self._check_open()
            self._writes += access != "read"
            checkpoints = access != "read" and self._writes % self._WRITES_PER_CHECKPOINT == 0
            if not (bulk or checkpoints or access == "durable"):
                self._loop_threads.add(threading.get_ident())
                with suppress(StoreUnavailable):
                    return self._transact(work, access)
            return await super().run(work, access, bulk=bulk)

    def _prepare(self, connection: Connection) -> None:
        if threading.get_ident() in self._loop_threads:
            connection.exec_driver_sql("PRAGMA busy_timeout=0").close()
            connection.exec_driver_sql("PRAGMA wal_autocheckpoint=0").close()
        connection.exec_driver_sql("PRAGMA journal_mode=WAL").close()
        connection.info["sync"] = None

    def _begin(self, connection: Connection, access: Access) -> None:
        if access == "read":
            connection.exec_driver_sql("BEGIN")
            return
        sync = "FULL" if access == "durable" else "NORMAL"
        if connection.info["sync"] != sync:
            connection.exec_driver_sql(f"PRAGMA synchronous={sync}")
            connection.info["sync"] = sync
        connection.exec_driver_sql("BEGIN IMMEDIATE")

    def _is_only_busy(self, error: DBAPIError) -> bool:
        code = getattr(error.orig, "sqlite_errorcode", 0)
        return error.statement == "BEGIN IMMEDIATE" and code == sqlite3.SQLITE_BUSY

    def _is_transient(self, error: DBAPIError) -> bool:
        return getattr(error.orig, "sqlite_errorcode", 0) & 0xFF in self._TRANSIENT
