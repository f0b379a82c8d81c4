"""Postgres, for many machines."""

import asyncio
from collections.abc import Callable, Collection
from contextlib import suppress

from sqlalchemy import URL, Connection, text

from perdure.core.errors import ConfigurationError
from perdure.redaction import keep_secret
from perdure.store.database import Access, Database

_RECONNECT_SECONDS = 0.5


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

    def notify(self, connection: Connection, reply_ids: Collection[str]) -> None:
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

    def _is_transient(self, error: Exception) -> bool:
        # Class 25 covers a standby that is not yet promoted, and the idle timeout above.
        state = getattr(error, "sqlstate", None) or ""
        return isinstance(
            error, (self._driver.OperationalError, self._driver.InterfaceError)
        ) or state.startswith("25")
