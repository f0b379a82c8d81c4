"""Postgres as operators set it up: several hosts, other encodings, and roles with few rights."""

import uuid

import psycopg
import pytest

from perdure import StoreError
from perdure.core.events import Custom
from perdure.store import Store
from perdure.store.engine.postgres import parse_url
from perdure.store.feeds.event_writer import write_events
from perdure.store.reads import listings
from perdure.store.replies import lifecycle
from perdure.store.replies.message_queue import ReplyInput
from perdure.store.store import _database_at
from tests.support.common import until
from tests.support.postgres import PASSWORD


async def open_reply(store, id):
    reply_input = ReplyInput(messages=[], metadata={})
    opening = lifecycle.Opening(
        reply_id=id, session=id, agent="a", run_id="1", reply_input=reply_input
    )
    await store.write(lifecycle.open_reply, opening)


async def check_that_it_works(url, id="r"):
    """Write through one store, and be notified through another."""
    writer, reader = await Store.open(url), await Store.open(url)
    reader._database.poll_interval = 3600

    def is_listening():
        with psycopg.connect(url) as connection:
            listeners = "SELECT 1 FROM pg_stat_activity WHERE query = 'LISTEN perdure'"
            return connection.execute(f"{listeners} AND datname = current_database()").fetchone()

    try:
        await open_reply(writer, id)
        with reader.feed.follow(id, 1) as events:
            await until(is_listening)
            assert await events.next(0.1) is None
            await writer.write(write_events, id, [Custom(name=id)])
            assert (await events.next(60)).name == id
        assert [session.id for session in await reader.read(listings.list_sessions, {})] == [id]
    finally:
        await writer.close()
        await reader.close()


def run(url, statement):
    with psycopg.connect(url, autocommit=True) as connection:
        connection.execute(statement)


@pytest.mark.parametrize(
    ("address", "password", "query"),
    [
        ("postgres://u:p@a:1,b:2/db", "p", {"host": "a,b", "port": "1,2"}),
        ("postgresql://u@a,b/db?sslmode=require", None, {"host": "a,b", "sslmode": "require"}),
        ("postgresql://u:p@[::1]:1,b/db", "p", {"host": "::1,b", "port": "1,"}),
        ("postgresql://u:1,2/3@a/db", "1,2/3", {}),
    ],
)
def test_a_list_of_hosts_is_read_as_libpq_reads_it(address, password, query):
    url = parse_url(address)
    assert (url.username, url.password, url.database, url.query) == ("u", password, "db", query)


async def test_of_several_hosts_the_one_that_is_up_is_used(postgres):
    await check_that_it_works(postgres.new_database().replace("@", "@127.0.0.1:9,"))


async def test_of_several_hosts_one_that_takes_no_writes_is_passed_over(postgres):
    url = postgres.new_database()
    run(url, f"ALTER DATABASE {url.rpartition('/')[2]} SET default_transaction_read_only = on")
    store = Store(_database_at(url.replace("@", "@127.0.0.1:9,"))).with_timeout(0)
    with pytest.raises(StoreError, match=r"@127\.0\.0\.1,127\.0\.0\.1/.*read-only") as error:
        await store.read(listings.list_sessions, {})
    await store.close()
    assert PASSWORD not in str(error.value)


async def test_a_sql_ascii_database_works(postgres):
    url = postgres.new_database("ENCODING 'SQL_ASCII' TEMPLATE template0")
    await check_that_it_works(url, "会话-é")


async def test_an_id_that_the_databases_encoding_lacks_is_blamed_on_that(postgres):
    store = await Store.open(postgres.new_database("ENCODING 'LATIN1' TEMPLATE template0"))
    with pytest.raises(StoreError, match=r"LATIN1.*encoding is UTF8"):
        await open_reply(store, "会话")
    await store.close()


async def test_a_role_is_told_which_right_it_lacks_and_needs_none_to_create_once_migrated(postgres):
    owners, role = postgres.new_database(), f"role_{uuid.uuid4().hex}"
    url = owners.replace("//perdure:", f"//{role}:")
    run(owners, f"CREATE ROLE {role} LOGIN PASSWORD '{PASSWORD}'")
    run(owners, "REVOKE ALL ON SCHEMA public FROM PUBLIC")
    with pytest.raises(StoreError, match=r"no schema.*USAGE and CREATE"):
        await Store.open(url)

    run(owners, f"GRANT USAGE ON SCHEMA public TO {role}")
    with pytest.raises(StoreError, match=r"permission denied for schema.*Grant this role CREATE"):
        await Store.open(url)

    await (await Store.open(owners)).close()
    run(owners, f"GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA public TO {role}")
    run(owners, f"GRANT USAGE ON ALL SEQUENCES IN SCHEMA public TO {role}")
    await check_that_it_works(url)
