"""A queued message records the task queue that its reply is to start on."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.add_column("perdure_inbox", sa.Column("task_queue", sa.Text))
