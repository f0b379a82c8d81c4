"""The first schema."""

from typing import Any
from uuid import uuid4

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None


def upgrade() -> None:
    serial = sa.BigInteger().with_variant(sa.Integer, "sqlite")
    identity = op.create_table("perdure_identity", _key("id"))
    op.bulk_insert(identity, [{"id": uuid4().hex}])
    op.create_table("perdure_agents", _key("task_queue"), _key("name"), _required("execution"))
    op.create_table(
        "perdure_sessions",
        _key("id"),
        sa.Column("root", sa.Text),
        sa.Column("reply_id", sa.Text),
        _required("updated_at", sa.Double),
        _required("memory"),
        sa.Index("perdure_sessions_recent", "root", "updated_at"),
    )
    op.create_table(
        "perdure_replies",
        _key("id"),
        _required("session_id"),
        _required("agent"),
        _required("run_id"),
        _required("created_at", sa.Double),
        sa.Column("ended_at", sa.Double),
        _required("last_offset", sa.Integer),
        _required("pruned", sa.Boolean),
        _required("books"),
        _required("metadata"),
        sa.Column("result", sa.Text),
        sa.Index("perdure_replies_session", "session_id"),
    )
    op.create_table(
        "perdure_entries",
        _key("id", serial),
        _required("session_id"),
        sa.Column("call_id", sa.Text),
        _required("body"),
        sa.Index("perdure_entries_session", "session_id", "id"),
    )
    waiting = sa.text("waiting_since IS NOT NULL")
    op.create_table(
        "perdure_calls",
        _key("root_session"),
        _key("id"),
        _required("root_reply"),
        _required("reply_id"),
        _required("turn", sa.Integer),
        _required("position", sa.Integer),
        sa.Column("waiting_since", sa.Double),
        _required("record"),
        sa.Column("late_result", sa.Text),
        sa.Index("perdure_calls_turn", "reply_id", "turn"),
        sa.Index(
            "perdure_calls_waiting", "root_session", sqlite_where=waiting, postgresql_where=waiting
        ),
    )
    op.create_table(
        "perdure_events", _key("reply_id"), _key("position", sa.Integer), _required("body")
    )
    op.create_table("perdure_verdicts", _key("reply_id"), _key("key"), _required("body"))
    op.create_table(
        "perdure_inbox",
        _key("position", serial),
        _required("session_id"),
        _required("id"),
        _required("state"),
        _required("reply_id"),
        _required("start"),
        sa.UniqueConstraint("session_id", "id", name="perdure_inbox_id"),
        sa.Index("perdure_inbox_state", "session_id", "state", "position"),
    )
    op.create_table("perdure_parcels", _key("session_id"), _key("id"), _required("body"))


def _key(name: str, type: Any = sa.Text) -> sa.Column[Any]:
    return sa.Column(name, type, primary_key=True)


def _required(name: str, type: Any = sa.Text) -> sa.Column[Any]:
    return sa.Column(name, type, nullable=False)
