"""The tables. A change here needs a migration, and a new `REVISION`."""

import json
from typing import Any

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    Double,
    Index,
    Integer,
    MetaData,
    Table,
    Text,
    UniqueConstraint,
    text,
)

from perdure.store.large_transactions import count_document

REVISION = "0002"

metadata = MetaData()
_Serial = BigInteger().with_variant(Integer, "sqlite")


# JSON in ASCII, so that NULs and lone surrogates survive both databases.
_ENCODER = json.JSONEncoder(separators=(",", ":"))


def encode(value: Any) -> str:
    return count_document(_ENCODER.encode(value))


def decode(text: str) -> Any:
    return json.loads(count_document(text))


identity = Table("perdure_identity", metadata, Column("id", Text, primary_key=True))

# What workers have registered, so that a client can suit a run to its agent.
agents = Table(
    "perdure_agents",
    metadata,
    Column("task_queue", Text, primary_key=True),
    Column("name", Text, primary_key=True),
    Column("execution", Text, nullable=False),
)

workers = Table(
    "perdure_workers",
    metadata,
    Column("id", Text, primary_key=True),
    Column("identity", Text, nullable=False),
    Column("task_queue", Text, nullable=False),
    Column("tools", Text, nullable=False),  # their names, by agent
    Column("started_at", Double, nullable=False),
    Column("lease_seconds", Double, nullable=False),
    Column("renewed_at", Double, nullable=False),
    Column("is_blocked", Boolean, nullable=False),  # whether its event loop is
    Column("lost_at", Double),
)

# The steps that are under way, and those whose workers were lost.
attempts = Table(
    "perdure_attempts",
    metadata,
    Column("reply_id", Text, primary_key=True),
    Column("step", Text, primary_key=True),
    Column("worker_id", Text, nullable=False),
    Column("token", Text, nullable=False),
    Column("runs", Integer, nullable=False),
)

# The replies that a client has interrupted.
interrupts = Table("perdure_interrupts", metadata, Column("reply_id", Text, primary_key=True))

sessions = Table(
    "perdure_sessions",
    metadata,
    Column("id", Text, primary_key=True),
    Column("root", Text),  # for a sub-agent's session: the session that it serves
    Column("reply_id", Text),  # the open or latest reply
    Column("updated_at", Double, nullable=False),
    Column("memory", Text, nullable=False),  # a SessionState
    Index("perdure_sessions_recent", "root", "updated_at"),
)

replies = Table(
    "perdure_replies",
    metadata,
    Column("id", Text, primary_key=True),
    Column("session_id", Text, nullable=False),
    Column("agent", Text, nullable=False),
    Column("run_id", Text, nullable=False),
    Column("created_at", Double, nullable=False),
    Column("ended_at", Double),
    Column("last_offset", Integer, nullable=False),
    Column("pruned", Boolean, nullable=False),
    Column("books", Text, nullable=False),  # a ReplyProgress
    Column("metadata", Text, nullable=False),
    Column("result", Text),
    Index("perdure_replies_session", "session_id"),
    Index("perdure_replies_prunable", "pruned", "ended_at"),
)

# The transcript, one row per block.
entries = Table(
    "perdure_entries",
    metadata,
    Column("id", _Serial, primary_key=True),
    Column("session_id", Text, nullable=False),
    Column("call_id", Text),
    Column("body", Text, nullable=False),
    Index("perdure_entries_session", "session_id", "id"),
)

calls = Table(
    "perdure_calls",
    metadata,
    Column("root_session", Text, primary_key=True),
    Column("id", Text, primary_key=True),
    Column("root_reply", Text, nullable=False),
    Column("reply_id", Text, nullable=False),
    Column("turn", Integer, nullable=False),
    Column("position", Integer, nullable=False),
    Column("waiting_since", Double),
    Column("record", Text, nullable=False),
    Column("late_result", Text),
    Index("perdure_calls_turn", "reply_id", "turn"),
    Index(
        "perdure_calls_waiting",
        "root_session",
        sqlite_where=text("waiting_since IS NOT NULL"),
        postgresql_where=text("waiting_since IS NOT NULL"),
    ),
)

events = Table(
    "perdure_events",
    metadata,
    Column("reply_id", Text, primary_key=True),
    Column("position", Integer, primary_key=True),
    Column("body", Text, nullable=False),
)

# How each signal was judged, so that it is judged once.
signal_outcomes = Table(
    "perdure_verdicts",
    metadata,
    Column("reply_id", Text, primary_key=True),
    Column("key", Text, primary_key=True),
    Column("body", Text, nullable=False),
)

# Messages sent to a busy session.
pending_messages = Table(
    "perdure_inbox",
    metadata,
    Column("position", _Serial, primary_key=True),
    Column("session_id", Text, nullable=False),
    Column("id", Text, nullable=False),
    Column("state", Text, nullable=False),  # steering, queued or taken
    Column("reply_id", Text, nullable=False),  # the reply that reads it
    Column("start", Text, nullable=False),  # the workflow input, should it start a reply
    Column("task_queue", Text),  # where that reply starts; if null, beside the one before it
    UniqueConstraint("session_id", "id", name="perdure_inbox_id"),
    Index("perdure_inbox_state", "session_id", "state", "position"),
)

# Values that are too large for Temporal, and offloaded text.
blobs = Table(
    "perdure_parcels",
    metadata,
    Column("session_id", Text, primary_key=True),
    Column("id", Text, primary_key=True),
    Column("body", Text, nullable=False),
)
