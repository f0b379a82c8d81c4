"""How many calls the cost of a batch's item leaves out."""

import sqlalchemy as sa
from alembic import op

revision = "0007"
down_revision = "0006"


def upgrade() -> None:
    column = sa.Column("unpriced_calls", sa.Integer, nullable=False, server_default="0")
    op.add_column("perdure_batch_items", column)
    # The usage table outlives a deleted session, whose item then still names its last reply. So
    # that reply is counted by itself, and the earlier attempts through the session.
    op.execute("""
        UPDATE perdure_batch_items SET unpriced_calls = (
            SELECT count(*) FROM perdure_usage u
            WHERE u.reply_id = perdure_batch_items.reply_id AND u.cost IS NULL
        ) + (
            SELECT count(*) FROM perdure_replies r JOIN perdure_usage u ON u.reply_id = r.id
            WHERE r.session_id = perdure_batch_items.session_id AND r.ended_at IS NOT NULL
            AND r.id <> coalesce(perdure_batch_items.reply_id, '') AND u.cost IS NULL
        )
    """)
