"""An index for pruning, and the task queue that a queued message's reply is to start on."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.create_index("perdure_replies_prunable", "perdure_replies", ["pruned", "ended_at"])
    op.add_column("perdure_inbox", sa.Column("task_queue", sa.Text))
