"""Alembic's entry point. `engine/migrate.py` supplies the connection and the transaction."""

from alembic import context

context.configure(
    connection=context.config.attributes["connection"], version_table="perdure_version"
)
context.run_migrations()
