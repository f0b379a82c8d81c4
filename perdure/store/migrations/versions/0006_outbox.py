"""One outbox for notifications and wakeups, and columns for what queries ask of calls."""

import json

import sqlalchemy as sa
from alembic import op

revision = "0006"
down_revision = "0005"

_ADD = "INSERT INTO perdure_outbox (destination, session_id, task_queue, due_at, body)"


def upgrade() -> None:
    _add_outbox()
    _move_into_outbox()
    _add_for_lists()
    _add_roots()
    _add_waits()
    written = sa.Column("written", sa.Integer, nullable=False, server_default="0")
    op.add_column("perdure_attempts", written)
    op.add_column("perdure_workers", sa.Column("failures", sa.Text))


def _add_outbox() -> None:
    op.create_table(
        "perdure_outbox",
        sa.Column("id", sa.BigInteger().with_variant(sa.Integer, "sqlite"), primary_key=True),
        sa.Column("destination", sa.Text, nullable=False),
        sa.Column("session_id", sa.Text, nullable=False),
        sa.Column("task_queue", sa.Text),
        sa.Column("due_at", sa.Double),
        sa.Column("worker_id", sa.Text),
        sa.Column("failures", sa.Integer, nullable=False, server_default="0"),
        sa.Column("unfinished_runs", sa.Integer, nullable=False, server_default="0"),
        sa.Column("body", sa.Text, nullable=False),
        sqlite_autoincrement=True,
    )
    op.create_index("perdure_outbox_line", "perdure_outbox", ["session_id", "destination", "id"])
    op.create_index("perdure_outbox_due", "perdure_outbox", ["due_at"])
    taken = sa.text("worker_id IS NOT NULL")
    where = {"sqlite_where": taken, "postgresql_where": taken}
    op.create_index("perdure_outbox_taken", "perdure_outbox", ["worker_id"], **where)  # type: ignore[arg-type]


def _move_into_outbox() -> None:
    bind = op.get_bind()
    notifications = bind.exec_driver_sql("""
        SELECT coalesce(s.root, s.id), n.task_queue, n.reply_id, n.body
        FROM perdure_notifications n JOIN perdure_replies r ON r.id = n.reply_id
        JOIN perdure_sessions s ON s.id = r.session_id ORDER BY n.due_at
    """)
    add = sa.text(f"{_ADD} VALUES (:to, :session, :queue, 0, :body)")
    for session, queue, reply_id, body in notifications.all():
        body = json.dumps(json.loads(body) | {"reply_id": reply_id})
        bind.execute(add, {"to": "middleware", "session": session, "queue": queue, "body": body})
    for (session,) in bind.exec_driver_sql("SELECT session_id FROM perdure_wakeups").all():
        body = json.dumps({"signal": "perdure.wake"})
        bind.execute(add, {"to": "run", "session": session, "queue": None, "body": body})
    op.drop_table("perdure_notifications")
    op.drop_table("perdure_wakeups")
    op.execute(f"""
        {_ADD} SELECT 'queue', session_id, min(task_queue), 0, '{{}}'
        FROM perdure_inbox WHERE state = 'queued' GROUP BY session_id
    """)
    op.execute(f"""
        {_ADD} SELECT 'batch', id, task_queue, 0, '{{}}' FROM perdure_batches WHERE id IN (
            SELECT batch_id FROM perdure_batch_items WHERE state NOT IN ('completed', 'failed'))
    """)


def _add_for_lists() -> None:
    bind, hold = op.get_bind(), ("session", "id", "by_session", "by_id")
    op.create_table(
        "perdure_moves",
        sa.Column("id", sa.BigInteger().with_variant(sa.Integer, "sqlite"), primary_key=True),
        sa.Column("session_id", sa.Text, nullable=False, index=True),
        sa.Column("was_at", sa.Double, nullable=False),
        sa.Column("moved_at", sa.Double, nullable=False, index=True),
    )
    holds = op.create_table(
        "perdure_holds", *(sa.Column(n, sa.Text, primary_key=True) for n in hold)
    )
    waiting = "SELECT root_session, id, record FROM perdure_calls WHERE waiting_since IS NOT NULL"
    for session, id, record in bind.exec_driver_sql(waiting).all():
        for by in json.loads(record).get("held_by", ()):
            bind.execute(holds.insert().values((session, id, by["session"], by["id"])))
    for table in ("perdure_schedules", "perdure_batches"):
        op.add_column(table, sa.Column("owner", sa.Text))
        this = sa.text(f"UPDATE {table} SET owner = :owner WHERE id = :id")
        for id, body in bind.exec_driver_sql(f"SELECT id, body FROM {table}").all():
            bind.execute(this, {"owner": json.loads(body).get("owner"), "id": id})


def _add_roots() -> None:
    op.add_column("perdure_replies", sa.Column("root_id", sa.Text))
    bind = op.get_bind()
    below = bind.exec_driver_sql("""
        SELECT r.id, r.books FROM perdure_replies r
        JOIN perdure_sessions s ON s.id = r.session_id WHERE s.root IS NOT NULL
    """)
    for id, progress in below.all():
        root = json.loads(progress)["ancestors"][0]["reply_id"]
        this = sa.text("UPDATE perdure_replies SET root_id = :root WHERE id = :id")
        bind.execute(this, {"root": root, "id": id})


def _add_waits() -> None:
    op.add_column("perdure_calls", sa.Column("waits_for", sa.Text))
    op.execute("""
        UPDATE perdure_calls SET answered_by = 'approver'
        WHERE answered_by IS NULL AND (waiting_since IS NOT NULL OR answered_at IS NOT NULL)
    """)
    bind = op.get_bind()
    unfinished = bind.exec_driver_sql("""
        SELECT c.root_session, c.id, c.record FROM perdure_calls c
        JOIN perdure_replies r ON r.id = c.reply_id WHERE r.ended_at IS NULL
    """)
    this = sa.text(
        "UPDATE perdure_calls SET waits_for = :kind WHERE root_session = :s AND id = :id"
    )
    for session, id, record in unfinished.all():
        call = json.loads(record)
        by_state = {"asking": "approval", "submitted": "result", "allowed": "worker"}
        kind = by_state.get(call.get("state"))
        if kind == "result" and call.get("is_question"):
            kind = "question"
        elif call.get("awaits_host"):
            kind = "host"
        elif call.get("wakes_at"):
            kind = "poll" if call.get("claim") else "sleep"
        bind.execute(this, {"kind": kind, "s": session, "id": id})
