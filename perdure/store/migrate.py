"""Bringing a database to the schema that this code expects."""

import threading
from pathlib import Path

from sqlalchemy import Connection, inspect, select

from perdure.core.errors import StoreError
from perdure.store.schema import REVISION, identity

MIGRATIONS = Path(__file__).with_name("migrations")
_MIGRATION_LOCK = int.from_bytes(b"perdure")
# Alembic keeps its connection in module globals, so two stores would write to each other's.
_ALEMBIC = threading.Lock()


def store_id(connection: Connection) -> str | None:
    """The store's identity, or None if it must be migrated first."""
    if not inspect(connection).has_table("perdure_version"):
        return None
    revision = connection.exec_driver_sql("SELECT version_num FROM perdure_version").scalar() or ""
    if revision > REVISION:
        raise StoreError(
            f"The store has schema {revision}, and is newer than this Perdure, which knows up "
            f"to {REVISION}. Upgrade Perdure here."
        )
    return connection.scalar(select(identity.c.id)) if revision == REVISION else None


def migrate(connection: Connection) -> str:
    """Migrate, in the caller's write transaction. Of those who race here, one does the work."""
    from alembic import command, config  # slow to import, and rarely needed

    if connection.dialect.name == "postgresql":
        connection.exec_driver_sql("SET LOCAL idle_in_transaction_session_timeout = 0")
        connection.exec_driver_sql(f"SELECT pg_advisory_xact_lock({_MIGRATION_LOCK})")
    if store_id(connection) is None:
        settings = config.Config(attributes={"connection": connection})
        settings.set_main_option("script_location", str(MIGRATIONS).replace("%", "%%"))
        with _ALEMBIC:
            command.upgrade(settings, REVISION)
    return str(connection.scalar(select(identity.c.id)))
