"""Workers and their steps, interrupts, an index for pruning, and a queued message's task queue."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.create_index("perdure_replies_prunable", "perdure_replies", ["pruned", "ended_at"])
    op.add_column("perdure_inbox", sa.Column("task_queue", sa.Text))
    op.create_table(
        "perdure_workers",
        sa.Column("id", sa.Text, primary_key=True),
        sa.Column("identity", sa.Text, nullable=False),
        sa.Column("task_queue", sa.Text, nullable=False),
        sa.Column("tools", sa.Text, nullable=False),
        sa.Column("started_at", sa.Double, nullable=False),
        sa.Column("lease_seconds", sa.Double, nullable=False),
        sa.Column("renewed_at", sa.Double, nullable=False),
        sa.Column("is_blocked", sa.Boolean, nullable=False),
        sa.Column("lost_at", sa.Double),
    )
    op.create_table(
        "perdure_attempts",
        sa.Column("reply_id", sa.Text, primary_key=True),
        sa.Column("step", sa.Text, primary_key=True),
        sa.Column("worker_id", sa.Text, nullable=False),
        sa.Column("token", sa.Text, nullable=False),
        sa.Column("runs", sa.Integer, nullable=False),
    )
    op.create_table("perdure_interrupts", sa.Column("reply_id", sa.Text, primary_key=True))
