"""Lists and housekeeping do no more work in a store that holds more."""

import pytest
from sqlalchemy import text

from perdure.store import Store, cleanup, lifecycle, queries
from perdure.store.message_queue import ReplyInput
from perdure.store.prepared_statements import driver_of
from tests.support.common import both_stores

ROWS = 20_000
OTHERS = {
    # The older half is pruned already, and has no events.
    "replies": "'r' || i, 's' || i, agent, run_id, i, i, 1, i <= :rows / 2, books, metadata, result"
    " FROM n, perdure_replies",
    "sessions": "'s' || i, NULL, 'r' || i, i, memory FROM n, perdure_sessions",
    "calls": "'s' || i, 'c', 'r' || i, 'r' || i, 1, 1, NULL, '{}', NULL FROM n",
    "entries": "1000 + i, 's' || i, NULL, '{}' FROM n",
    "events": f"'r' || i, 1, '{'x' * 400}' FROM n WHERE i > :rows / 2",
}
OPERATIONS = {
    "sessions": lambda tx: queries.list_sessions(tx, 10, 0),
    "session": lambda tx: queries.find_session(tx, "s"),
    "pending": lambda tx: queries.pending(tx, None),
    "pending in a session": lambda tx: queries.pending(tx, "s"),
    "calls": lambda tx: queries.audit(tx, "s"),
    "history": lambda tx: queries.history(tx, "s"),
    "runs": lambda tx: cleanup.runs_of(tx, "s"),
    "prune": lambda tx: cleanup.prune(tx, ROWS),
    "prune nothing": lambda tx: cleanup.prune(tx, 0),
    "erase": lambda tx: cleanup.erase(tx, "s"),
}


@pytest.fixture
async def large_store(store_url):
    """The session `s`, among many others."""

    def fill(tx):
        numbers = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < :rows)"
        for table, rows in OTHERS.items():
            tx.execute(text(f"{numbers} INSERT INTO perdure_{table} SELECT {rows}"), {"rows": ROWS})
        if tx.connection.dialect.name == "postgresql":  # as autovacuum would
            tx.execute(text("ANALYZE"))

    store = await Store.open(store_url)
    reply_input = ReplyInput(messages=[], metadata={})
    opening = lifecycle.Opening(
        reply_id="r", session="s", agent="a", run_id="1", reply_input=reply_input
    )
    await store.write(lifecycle.open_reply, opening)
    await store.write(lifecycle.close_reply, "r", lifecycle.ORPHANED)
    await store.bulk.write(fill)
    yield store
    await store.close()


def rows_visited(tx, operation):
    """Postgres counts them. SQLite counts instructions, of which a row takes three or more."""
    if tx.connection.dialect.name == "postgresql":
        read = text("SELECT sum(seq_tup_read + idx_tup_fetch) FROM pg_stat_xact_user_tables")
        before = tx.execute(read).scalar()
        operation(tx)
        return tx.execute(read).scalar() - before
    ticks = []
    driver_of(tx.connection).set_progress_handler(lambda: ticks.append(1), 3)
    operation(tx)
    driver_of(tx.connection).set_progress_handler(None, 0)
    return len(ticks)


@both_stores
async def test_no_list_or_housekeeping_scans_a_table(large_store):
    visited = {
        name: await large_store.bulk.write(rows_visited, operation)
        for name, operation in OPERATIONS.items()
    }
    assert {name: rows for name, rows in visited.items() if rows > ROWS / 4} == {}
