"""Owners and labels, usage, news, notifications, tokens, and what a fork needs to know."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"

_Serial = sa.BigInteger().with_variant(sa.Integer, "sqlite")


def upgrade() -> None:
    _extend_sessions()
    _extend_replies_and_calls()
    _add_forks()
    _add_usage()
    _add_news_and_notifications()
    _add_tokens()


def _extend_sessions() -> None:
    for name in ("agent", "owner", "labels", "title", "forked_from", "dropped_calls"):
        op.add_column("perdure_sessions", sa.Column(name, sa.Text))
    op.add_column("perdure_sessions", _flag("hidden"))
    op.add_column(
        "perdure_sessions", sa.Column("rewinds", sa.Integer, nullable=False, server_default="0")
    )
    op.execute(
        "UPDATE perdure_sessions SET agent = "
        "(SELECT agent FROM perdure_replies WHERE perdure_replies.id = perdure_sessions.reply_id) "
        "WHERE root IS NULL"
    )
    op.create_index("perdure_sessions_agent", "perdure_sessions", ["agent", "updated_at"])
    op.create_index("perdure_sessions_hidden", "perdure_sessions", ["hidden", "updated_at"])
    _partial_index("perdure_sessions_owner", ["owner", "updated_at"], "owner IS NOT NULL")
    op.create_table(
        "perdure_labels",
        sa.Column("session_id", sa.Text, primary_key=True),
        sa.Column("name", sa.Text, primary_key=True),
        sa.Column("value", sa.Text, nullable=False),
        sa.Column("updated_at", sa.Double, nullable=False),
    )
    op.create_index("perdure_labels_recent", "perdure_labels", ["name", "value", "updated_at"])


def _extend_replies_and_calls() -> None:
    op.add_column("perdure_agents", _flag("is_sub_agent"))
    op.add_column("perdure_replies", _flag("rewound"))
    _partial_index("perdure_replies_open", ["created_at", "session_id"], "ended_at IS NULL")
    _partial_index("perdure_replies_agent", ["agent"], "ended_at IS NULL")
    op.add_column("perdure_calls", sa.Column("answered_at", sa.Double))
    _partial_index("perdure_calls_answered", ["answered_at"], "answered_at IS NOT NULL")
    op.add_column("perdure_calls", sa.Column("answered_by", sa.Text))
    op.execute("UPDATE perdure_calls SET answered_by = 'approver' WHERE waiting_since IS NOT NULL")
    _partial_index(
        "perdure_calls_oldest", ["waiting_since", "root_session"], "waiting_since IS NOT NULL"
    )
    _partial_index("perdure_calls_asked", ["answered_by"], "answered_by IS NOT NULL")
    _partial_index("perdure_calls_role", ["root_session", "answered_by"], "answered_by IS NOT NULL")


def _add_forks() -> None:
    _partial_index("perdure_entries_call", ["session_id", "call_id"], "call_id IS NOT NULL")
    op.create_table(
        "perdure_checkpoints",
        sa.Column("session_id", sa.Text, primary_key=True),
        sa.Column("last_entry", sa.BigInteger, primary_key=True),
        sa.Column("body", sa.Text, nullable=False),
    )
    op.create_table(
        "perdure_effects",
        sa.Column("id", _Serial, primary_key=True),
        sa.Column("session_id", sa.Text, nullable=False),
        sa.Column("key", sa.Text, nullable=False),
        sa.Column("call_id", sa.Text),
        sa.Column("body", sa.Text, nullable=False),
    )
    op.create_index("perdure_effects_key", "perdure_effects", ["session_id", "key"])


def _add_usage() -> None:
    tokens = ("input_tokens", "output_tokens", "cached_tokens", "cache_write_tokens")
    op.create_table(
        "perdure_usage",
        sa.Column("reply_id", sa.Text, primary_key=True),
        sa.Column("id", sa.Text, primary_key=True),
        sa.Column("at", sa.Double, nullable=False),
        sa.Column("day", sa.Text, nullable=False),
        sa.Column("owner", sa.Text),
        sa.Column("labels", sa.Text, nullable=False),
        sa.Column("agent", sa.Text, nullable=False),
        sa.Column("model", sa.Text, nullable=False),
        *(sa.Column(name, sa.BigInteger, nullable=False) for name in tokens),
        sa.Column("cost", sa.Double),
    )
    op.create_index("perdure_usage_at", "perdure_usage", ["at"])
    _partial_index("perdure_usage_owner", ["owner", "at"], "owner IS NOT NULL")


def _add_news_and_notifications() -> None:
    op.create_table(
        "perdure_news",
        sa.Column("id", _Serial, primary_key=True),
        sa.Column("at", sa.Double, nullable=False),
        sa.Column("session_id", sa.Text, nullable=False),
        sa.Column("body", sa.Text, nullable=False),
        sqlite_autoincrement=True,
    )
    op.create_table(
        "perdure_notifications",
        sa.Column("id", sa.Text, primary_key=True),
        sa.Column("task_queue", sa.Text, nullable=False),
        sa.Column("reply_id", sa.Text, nullable=False),
        sa.Column("due_at", sa.Double, nullable=False),
        sa.Column("worker_id", sa.Text),
        sa.Column("body", sa.Text, nullable=False),
    )
    op.create_index("perdure_notifications_due", "perdure_notifications", ["task_queue", "due_at"])
    _partial_index("perdure_notifications_taken", ["worker_id"], "worker_id IS NOT NULL")


def _add_tokens() -> None:
    op.create_table(
        "perdure_tokens",
        sa.Column("hash", sa.Text, primary_key=True),
        *(sa.Column(name, sa.Text, nullable=False) for name in ("id", "name", "body")),
    )


def _flag(name: str) -> sa.Column[bool]:
    return sa.Column(name, sa.Boolean, nullable=False, server_default=sa.false())


def _partial_index(name: str, columns: list[str], where: str) -> None:
    table, condition = name.rpartition("_")[0], sa.text(where)
    op.create_index(name, table, columns, sqlite_where=condition, postgresql_where=condition)
