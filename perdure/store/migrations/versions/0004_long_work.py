"""Sleeps, handoffs, hosts, rate limits, schedules and batches."""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    _add_sleeps_handoffs_and_hosts()
    _add_rate_limits()
    _add_schedules_and_batches()


def _add_sleeps_handoffs_and_hosts() -> None:
    op.add_column("perdure_workers", sa.Column("host", sa.Text))
    op.add_column("perdure_sessions", sa.Column("handoffs", sa.Text))
    op.add_column("perdure_sessions", sa.Column("host", sa.Text))
    op.add_column("perdure_calls", sa.Column("wakes_at", sa.Double))
    op.add_column("perdure_calls", sa.Column("awaits_host", sa.Text))
    is_suspended = "wakes_at IS NOT NULL OR awaits_host IS NOT NULL"
    _partial_index("perdure_calls_suspended", "perdure_calls", ["root_session"], is_suspended)
    _partial_index(
        "perdure_calls_host", "perdure_calls", ["awaits_host"], "awaits_host IS NOT NULL"
    )
    op.create_table(
        "perdure_wakeups",
        sa.Column("id", sa.Text, primary_key=True),
        sa.Column("session_id", sa.Text, nullable=False),
        sa.Column("created_at", sa.Double, nullable=False),
    )


def _add_rate_limits() -> None:
    op.create_table(
        "perdure_permits",
        sa.Column("id", sa.Text, primary_key=True),
        sa.Column("name", sa.Text, nullable=False),
        sa.Column("worker_id", sa.Text),
        sa.Column("counts_until", sa.Double, nullable=False),
    )
    op.create_index("perdure_permits_counted", "perdure_permits", ["name", "counts_until"])
    _partial_index(
        "perdure_permits_held", "perdure_permits", ["name", "worker_id"], "worker_id IS NOT NULL"
    )
    op.create_table(
        "perdure_permit_requests",
        sa.Column("name", sa.Text, primary_key=True),
        sa.Column("worker_id", sa.Text, primary_key=True),
        sa.Column("wanted", sa.Integer, nullable=False),
        sa.Column("since", sa.Double, nullable=False),
        sa.Column("renewed_at", sa.Double, nullable=False),
    )


def _add_schedules_and_batches() -> None:
    op.create_table(
        "perdure_schedules",
        sa.Column("id", sa.Text, primary_key=True),
        sa.Column("labels", sa.Text, nullable=False),
        sa.Column("body", sa.Text, nullable=False),
        sa.Column("input", sa.Text, nullable=False),
    )
    op.create_table(
        "perdure_batches",
        sa.Column("id", sa.Text, primary_key=True),
        sa.Column("task_queue", sa.Text, nullable=False),
        sa.Column("created_at", sa.Double, nullable=False),
        sa.Column("labels", sa.Text, nullable=False),
        sa.Column("body", sa.Text, nullable=False),
        sa.Column("digest", sa.Text, nullable=False),
    )
    op.create_index("perdure_batches_recent", "perdure_batches", ["created_at"])
    op.create_table(
        "perdure_batch_items",
        sa.Column("batch_id", sa.Text, primary_key=True),
        sa.Column("position", sa.Integer, primary_key=True),
        sa.Column("session_id", sa.Text, nullable=False),
        sa.Column("state", sa.Text, nullable=False),
        sa.Column("attempt", sa.Integer, nullable=False),
        sa.Column("checked_at", sa.Double),
        sa.Column("must_stop", sa.Boolean, nullable=False, server_default=sa.false()),
        sa.Column("reply_id", sa.Text),
        sa.Column("cost", sa.Double),
    )
    items = "perdure_batch_items"
    op.create_index("perdure_batch_items_state", items, ["batch_id", "state", "position"])
    op.create_index("perdure_batch_items_session", items, ["session_id"])


def _partial_index(name: str, table: str, columns: list[str], where: str) -> None:
    op.create_index(
        name, table, columns, sqlite_where=sa.text(where), postgresql_where=sa.text(where)
    )
