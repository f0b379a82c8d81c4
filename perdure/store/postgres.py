"""Postgres, for many machines."""

import asyncio
import re
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any

from sqlalchemy import URL, Connection, make_url, text

from perdure.core.errors import ConfigurationError
from perdure.redaction import keep_secret
from perdure.store.database import Access, Database
from perdure.store.worker_locks import AdvisoryLocks

_RECONNECT_SECONDS = 0.5
_DEFAULTS = {
    "connect_timeout": "5",
    "keepalives_idle": "5",
    "tcp_user_timeout": "15000",
    # Otherwise it is the database's own, and under SQL_ASCII psycopg returns text as bytes.
    "client_encoding": "utf8",
}
_REMEDIES = {
    "42501": "Grant this role CREATE on the schema and all rights on Perdure's tables, or connect "
    "once as a role that may create and alter them.",
    "3F000": "Create a schema on this role's search_path, and grant the role USAGE and CREATE.",
    "22P05": "Use a database whose encoding is UTF8.",
}
_AUTHORITY = re.compile(r"postgres[\w+]*://(?:[^:/]*(?::[^@]*)?@)?(?P<hosts>[^/?]*)")
_HOST = re.compile(r"(?:\[(?P<ipv6>[^\]]+)\]|(?P<name>[^:@]+))(?::(?P<port>\d+))?")


def parse_url(address: str) -> URL:
    """Like `make_url`, but also for libpq's `host1:5432,host2:5432`, which moves to the query."""
    found = _AUTHORITY.match(address)
    if not (found and "," in found["hosts"]):
        return make_url(address)
    listed = found["hosts"].split(",")
    hosts = [host for text in listed if (host := _HOST.fullmatch(text))]
    if len(hosts) < len(listed):
        raise ValueError("A host is malformed.")
    url = make_url(address[: found.start("hosts")] + address[found.end("hosts") :])
    names = ",".join(host["ipv6"] or host["name"] for host in hosts)
    ports = ",".join(host["port"] or "" for host in hosts)
    return url.update_query_dict({"host": names} | ({"port": ports} if ports.strip(",") else {}))


class Postgres(Database):
    poll_interval = 1.0
    locks = AdvisoryLocks()
    _NOTIFY = text("SELECT pg_notify('perdure', id) FROM unnest(CAST(:ids AS text[])) AS id")

    def __init__(self, url: URL) -> None:
        keep_secret(url.password)
        keep_secret(url.query.get("password"))
        hosts = ",".join(url.normalized_query.get("host", ()))
        # Of several hosts libpq takes the first that answers, which may be a standby.
        primary = {"target_session_attrs": "read-write"} if "," in hosts else {}
        url = url.set(drivername="postgresql+psycopg", query=_DEFAULTS | primary | dict(url.query))
        host = hosts if primary else url.host
        name = URL.create("postgresql", url.username, None, host, url.port, url.database)
        try:
            super().__init__(url, name.render_as_string(), writers=6)
        except ImportError:
            raise ConfigurationError(
                "A Postgres store needs psycopg. Install Perdure with its extra `postgres`."
            ) from None
        self._options: dict[str, Any] = {
            **self._engine.dialect.create_connect_args(url)[1],
            "autocommit": True,
        }
        """For `psycopg.connect`, to open a connection beside those that run transactions."""

    def notify(self, connection: Connection, reply_ids: Collection[str]) -> None:
        connection.execute(self._NOTIFY, {"ids": list(reply_ids)})

    async def listen(self, wake: Callable[[str | None], None]) -> None:
        import psycopg

        while True:
            with suppress(psycopg.Error):
                async with await psycopg.AsyncConnection.connect(**self._options) as own:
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
        outages = (self._driver.OperationalError, self._driver.InterfaceError)
        return isinstance(error, outages) or state.startswith("25")

    def _remedy(self, error: Exception) -> str:
        return _REMEDIES.get(getattr(error, "sqlstate", "")) or super()._remedy(error)
