"""Connections and transactions: all that differs between SQLite and Postgres."""

import asyncio
import sqlite3
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Literal, TypeVar

from sqlalchemy import URL, Connection, NullPool, create_engine, make_url, text
from sqlalchemy.exc import ArgumentError, DBAPIError, InterfaceError, OperationalError

from perdure.core.errors import ConfigurationError, StoreError, StoreUnavailable
from perdure.core.redaction import keep_secret, redact

T = TypeVar("T")
_RECONNECT_SECONDS = 0.5
# A durable transaction is on the disk, and survives a power cut, before it returns.
Access = Literal["read", "write", "durable"]


class Database(ABC):
    """Runs synchronous transactions on threads, each of which keeps one connection."""

    poll_interval: float

    def __init__(self, url: URL, name: str, writers: int, **connect_args: object) -> None:
        self.name = name
        self._engine = create_engine(
            url, poolclass=NullPool, isolation_level="AUTOCOMMIT", connect_args=connect_args
        )
        self._readers = ThreadPoolExecutor(2, "perdure-read")
        self._writers = ThreadPoolExecutor(writers, "perdure-write")
        self._connections: dict[int, Connection] = {}

    async def run(self, work: Callable[[Connection], T], access: Access) -> T:
        threads = self._readers if access == "read" else self._writers
        try:
            done = threads.submit(self._transact, work, access)
        except RuntimeError:
            raise StoreError("This client has been closed. Connect a new one.") from None
        return await asyncio.wrap_future(done)

    async def close(self) -> None:
        def close() -> None:
            self._readers.shutdown()
            self._writers.shutdown()
            while self._connections:
                self._connections.popitem()[1].close()

        await asyncio.to_thread(close)

    def announce(self, connection: Connection, reply_ids: Collection[str]) -> None:  # noqa: B027
        """Tell other processes, when the transaction commits, that these replies have events."""

    async def listen(self, wake: Callable[[str | None], None]) -> None:  # noqa: B027
        """Call `wake` with each announced reply, or with None if some may have been missed."""

    @abstractmethod
    def _prepare(self, connection: Connection) -> None: ...

    @abstractmethod
    def _begin(self, connection: Connection, access: Access) -> None: ...

    @abstractmethod
    def _is_transient(self, error: DBAPIError) -> bool: ...

    def _transact(self, work: Callable[[Connection], T], access: Access) -> T:
        thread = threading.get_ident()
        try:
            if (connection := self._connections.get(thread)) is None:
                connection = self._connections[thread] = self._engine.connect()
                self._prepare(connection)
            self._begin(connection, access)
            try:
                result = work(connection)
            except DBAPIError:
                raise
            except BaseException:
                connection.exec_driver_sql("ROLLBACK")
                raise
            connection.exec_driver_sql("COMMIT")
            return result
        except DBAPIError as error:
            if broken := self._connections.pop(thread, None):
                broken.invalidate()
            raise self._explain(error) from None

    def _explain(self, error: DBAPIError) -> StoreError:
        # Only the driver's own first line: the rest quotes the statement and users' data.
        cause = redact(str(error.orig).strip().partition("\n")[0])
        if self._is_transient(error):
            return StoreUnavailable(
                f"The store {self.name} is unavailable: {cause}. "
                "Check PERDURE_STORE, and that the database is up, unlocked and not full."
            )
        return StoreError(
            f"The store {self.name} cannot be used: {cause}. "
            "Point PERDURE_STORE at the right database, or restore this one from a backup."
        )


class SQLite(Database):
    poll_interval = 0.01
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

    def _prepare(self, connection: Connection) -> None:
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

    def _is_transient(self, error: DBAPIError) -> bool:
        return getattr(error.orig, "sqlite_errorcode", 0) & 0xFF in self._TRANSIENT


class Postgres(Database):
    poll_interval = 1.0
    _NOTIFY = text("SELECT pg_notify('perdure', id) FROM unnest(CAST(:ids AS text[])) AS id")

    def __init__(self, url: URL) -> None:
        keep_secret(url.password)
        keep_secret(url.query.get("password"))
        defaults = {"connect_timeout": "5", "keepalives_idle": "5", "tcp_user_timeout": "15000"}
        self._url = url.set(drivername="postgresql+psycopg", query=defaults | dict(url.query))
        name = URL.create("postgresql", url.username, None, url.host, url.port, url.database)
        try:
            super().__init__(self._url, name.render_as_string(), writers=6)
        except ImportError:
            raise ConfigurationError(
                "A Postgres store needs psycopg. Install Perdure with its extra `postgres`."
            ) from None

    def announce(self, connection: Connection, reply_ids: Collection[str]) -> None:
        connection.execute(self._NOTIFY, {"ids": list(reply_ids)})

    async def listen(self, wake: Callable[[str | None], None]) -> None:
        import psycopg

        _, options = self._engine.dialect.create_connect_args(self._url)
        while True:
            with suppress(psycopg.Error):
                async with await psycopg.AsyncConnection.connect(autocommit=True, **options) as own:
                    await own.execute("LISTEN perdure")
                    wake(None)
                    async for notification in own.notifies():
                        wake(notification.payload)
            await asyncio.sleep(_RECONNECT_SECONDS)

    def _prepare(self, connection: Connection) -> None:
        # A frozen worker must not hold a reply's lock for ever, nor others wait for it in silence.
        connection.exec_driver_sql("SET idle_in_transaction_session_timeout = '10s'")
        connection.exec_driver_sql("SET lock_timeout = '2s'")

    def _begin(self, connection: Connection, access: Access) -> None:
        isolation = "REPEATABLE READ READ ONLY" if access == "read" else "READ COMMITTED"
        connection.exec_driver_sql(f"BEGIN ISOLATION LEVEL {isolation}")
        if access == "durable":
            connection.exec_driver_sql(
                "SELECT set_config('synchronous_commit', 'on', true) "
                "WHERE current_setting('synchronous_commit') = 'off'"
            )

    def _is_transient(self, error: DBAPIError) -> bool:
        # Class 25 covers a standby that is not yet promoted, and the idle timeout above.
        state = getattr(error.orig, "sqlstate", None) or ""
        return isinstance(error, OperationalError | InterfaceError) or state.startswith("25")


def open_database(address: str) -> Database:
    try:
        url = make_url(address)
    except (ArgumentError, ValueError):
        url = URL.create("unknown")
    match url.get_backend_name():
        case "sqlite":
            return SQLite(url)
        # An unescaped @ leaves part of the password in the host, which errors would then show.
        case "postgresql" | "postgres" if "@" not in (url.host or ""):
            return Postgres(url)
    raise ConfigurationError(
        "The store's address is not understood. Set PERDURE_STORE to sqlite:///PATH or "
        "postgresql://USER:PASSWORD@HOST/DATABASE, with the password percent-encoded."
    )
