"""Bringing a database to the schema that this code expects."""

import threading
from pathlib import Path

from sqlalchemy import Connection, inspect, select

from perdure.core.errors import StoreError
from perdure.store.engine.database import Database
from perdure.store.schema import REVISION, identity

MIGRATIONS = Path(__file__).parents[1] / "migrations"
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


def migrate(database: Database, connection: Connection) -> str:
    """Migrate, in the caller's write transaction. Of those who race here, one does the work."""
    if connection.dialect.name == "postgresql":
        connection.exec_driver_sql("SET LOCAL idle_in_transaction_session_timeout = 0")
        connection.exec_driver_sql(f"SELECT pg_advisory_xact_lock({_MIGRATION_LOCK})")
    if store_id(connection) is None:
        _check_no_worker_lives(database, connection)
        if inspect(connection).has_table("perdure_version"):
            database.keep_copy(f"before-{REVISION}")
        upgrade(connection)
    return str(connection.scalar(select(identity.c.id)))


def upgrade(connection: Connection) -> None:
    from alembic import command, config  # slow to import, and rarely needed

    settings = config.Config(attributes={"connection": connection})
    settings.set_main_option("script_location", str(MIGRATIONS).replace("%", "%%"))
    with _ALEMBIC:
        command.upgrade(settings, REVISION)


def _check_no_worker_lives(database: Database, connection: Connection) -> None:
    """An older worker would go on by its own rules, in tables that have changed under it."""
    if not inspect(connection).has_table("perdure_workers"):
        return
    known: dict[str, str] = dict(
        connection.exec_driver_sql("SELECT id, identity FROM perdure_workers").all()
    )
    if living := known.keys() - database.locks.free_among(connection, known):
        names = ", ".join(sorted(known[id] for id in living))
        raise StoreError(
            f"The store {database.name} must be migrated to schema {REVISION}, but a worker of an "
            f"earlier release still uses it: {names}. Stop that, or use its release here."
        )
