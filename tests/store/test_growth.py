"""Lists and housekeeping do no more work in a store that holds more."""

import pytest
from sqlalchemy import text

from perdure.store import Store, cleanup, effects, lifecycle, listings, queries, unsettled_calls
from perdure.store.listings import Query
from perdure.store.message_queue import ReplyInput
from perdure.store.prepared_statements import driver_of
from tests.support.common import both_stores

ROWS = 20_000
CALL = '{"id": "c", "name": "pay", "state": "asking"}'
COLUMNS = {
    "replies": "id, session_id, agent, run_id, created_at, ended_at, last_offset, pruned, books,"
    " metadata, result",
    "sessions": "id, reply_id, updated_at, memory, agent, owner",
    "labels": "session_id, name, value, updated_at",
    "calls": "root_session, id, root_reply, reply_id, turn, position, waiting_since, record,"
    " answered_at, answered_by, in_doubt_since",
    "entries": "id, session_id, call_id, body",
    "events": "reply_id, position, body",
}
OTHERS = {
    # The older half is pruned already, and has no events. One in ten is open.
    "replies": "'r' || i, 's' || i, 'a' || (i % 500), run_id, i, CASE WHEN i % 10 > 0 THEN i END,"
    " 1, i <= :rows / 2, books, metadata, result FROM n, perdure_replies",
    "sessions": "'s' || i, 'r' || i, i, memory, 'a' || (i % 500), 'o' || (i % 5000)"
    " FROM n, perdure_sessions",
    "labels": "'s' || i, 'plan', 'free', i FROM n"
    " UNION ALL SELECT 's' || i, 'tenant', 't' || (i % 1000), i FROM n",
    "calls": "'s' || i, 'c', 'r' || i, 'r' || i, 1, 1, CASE WHEN i % 10 = 0 THEN i END,"
    f" '{CALL}', CASE WHEN i % 10 > 0 THEN i END, 'approver', CASE WHEN i % 10 = 5 THEN i END"
    " FROM n",
    "entries": "1000 + i, 's' || i, NULL, '{}' FROM n",
    "events": f"'r' || i, 1, '{'x' * 400}' FROM n WHERE i > :rows / 2",
}


def page(list, *arguments, **filters):
    more = {name: filters.pop(name) for name in ("status", "hidden") if name in filters}
    return lambda tx: list(tx, *arguments, Query(limit=10, **filters), **more)


OPERATIONS = {
    "sessions": page(listings.list_sessions),
    "an owner's": page(listings.list_sessions, owner="o7"),
    "an agent's": page(listings.list_sessions, agent="a7"),
    "with a common label": page(listings.list_sessions, labels={"plan": "free"}),
    "with a rare one too": page(listings.list_sessions, labels={"plan": "free", "tenant": "t7"}),
    "that wait": page(listings.list_sessions, status="waiting"),
    "that have ended": page(listings.list_sessions, status="ended"),
    "a rare agent's, with a common label": page(
        listings.list_sessions, agent="a7", labels={"plan": "free"}
    ),
    "that have asked a rare role": page(listings.list_sessions, answered_by=["manager"]),
    "that have asked a common role": page(listings.list_sessions, answered_by=["approver"]),
    "that are hidden": page(listings.list_sessions, hidden=True),
    "session": lambda tx: listings.find_session(tx, "s"),
    "replies": lambda tx: listings.list_replies(tx, "s"),
    "pending": page(listings.pending, None),
    "pending for an owner": page(listings.pending, None, owner="o10"),
    "pending with a label": page(listings.pending, None, labels={"plan": "free"}),
    "pending with a rare label": page(listings.pending, None, labels={"tenant": "t10"}),
    "pending for a rare agent": page(listings.pending, None, agent="a7"),
    "pending for a rare role": page(listings.pending, None, answered_by=["manager"]),
    "pending in a session": page(listings.pending, "s"),
    "unsettled": lambda tx: unsettled_calls.oldest_first(tx, None, Query(limit=10), None),
    "what may hold a call": lambda tx: effects.that_may_hold(tx, "s", "pay"),
    "snapshot": lambda tx: queries.snapshot(tx, "s"),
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
            into = f"INSERT INTO perdure_{table} ({COLUMNS[table]})"
            tx.execute(text(f"{numbers} {into} SELECT {rows}"), {"rows": ROWS})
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


@both_stores
async def test_a_page_is_the_same_whichever_index_it_is_read_from(large_store, monkeypatch):
    def pages(tx):
        free, rare = {"plan": "free"}, {"tenant": "t10"}
        sessions = [
            page(listings.list_sessions, labels=free | rare, agent="a10", status="waiting"),
            page(listings.list_sessions, labels=free, status="ended", hidden=False),
            page(listings.list_sessions, labels=rare, answered_by=["approver"], offset=15),
            page(listings.list_sessions, owner="o10", status="running"),
        ]
        calls = [page(listings.pending, None, agent="a10", labels=rare)]
        return [
            *([session.id for session in one(tx)] for one in sessions),
            *([call.session for call in one(tx)] for one in calls),
        ]

    of_tenant = [f"s{i}" for i in range(10, ROWS, 1000)]
    ended = [f"s{ROWS - i}" for i in (*range(1, 10), 11)]
    expected = [of_tenant[::-1][:10], ended, of_tenant[::-1][15:], [], of_tenant[:10]]
    for sample in (1, 15, 200):
        monkeypatch.setattr("perdure.store.filters._SAMPLE", sample)
        found = await large_store.bulk.read(pages)
        assert found == expected
