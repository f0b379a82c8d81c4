"""Session ids that Perdure's limit allows, on servers that hold less.

The development server runs only on SQLite, so what a server on Postgres says is put in its place.
"""

import pytest
from temporalio.service import RPCError, RPCStatusCode

from perdure import LimitExceeded
from perdure.store import schema
from perdure.testing import call
from tests.support.common import agent, recorder
from tests.support.temporal_server import TemporalServer

# As reported in https://github.com/temporalio/temporal/issues/7506.
FAILED_INSERT = (
    "createOrUpdateCurrentExecution failed. Failed to insert into current_executions table. "
    "Error: pq: value too long for type character varying(255)"
)


def failing(message, status):
    async def fail(*arguments, **options):
        raise RPCError(message, status, b"")

    return fail


async def test_the_longest_id_that_a_server_takes_works_and_a_longer_one_is_refused(world):
    clerk = agent(call("pay"), "Paid.", name="c" * 64, tools=[recorder()])
    boss = agent(call("clerk", task="Pay."), "Done.", "More.", tools=[clerk.as_tool("clerk")])
    async with TemporalServer("limit.maxIDLength=255") as server:
        world.address = server.address
        async with world.serve(boss) as client:
            with pytest.raises(LimitExceeded, match=r"300 bytes.*255.*shorter"):
                await client.start("helper", "long " * 1000, session="s" * 300)
            assert (
                await client._store.read(lambda tx: tx.execute(schema.blobs.select()).all()) == []
            )

            # Neither a sub-agent's id nor the queue's grows with the session's.
            reply = await client.start("helper", "go", session="s" * 255)
            [waiting] = (await reply.wait()).pending
            queued = await client.start("helper", "more", session="s" * 255, on_busy="queue")
            await reply.confirm(waiting.id)
            assert [(await one.result()).text for one in (reply, queued)] == ["Done.", "More."]


async def test_a_server_on_postgres_is_not_sent_an_id_past_its_column(world, monkeypatch):
    async with world.serve(agent("Hi.")) as client:
        service = client.temporal.workflow_service
        get_cluster_info = service.get_cluster_info

        async def on_postgres(request, **options):
            cluster = await get_cluster_info(request, **options)
            assert cluster.persistence_store == "sqlite"
            cluster.persistence_store = "postgres12"
            return cluster

        await (await client.start("helper", "hi", session=world.session.ljust(300, "a"))).result()
        monkeypatch.setattr(service, "get_cluster_info", on_postgres)
        with pytest.raises(LimitExceeded, match=r"256 characters.*255"):
            await client.start("helper", "hi", session=world.session.ljust(256, "b"))
        # The column counts characters, not bytes.
        await (await client.start("helper", "hi", session=world.session.ljust(255, "é"))).result()


async def test_a_server_that_does_not_say_what_it_runs_on_is_judged_by_its_error(
    world, monkeypatch
):
    async with world.connect() as client:
        service = client.temporal.workflow_service
        denied = failing("Request unauthorized.", RPCStatusCode.PERMISSION_DENIED)
        monkeypatch.setattr(service, "get_cluster_info", denied)
        insert = failing(FAILED_INSERT, RPCStatusCode.UNAVAILABLE)
        monkeypatch.setattr(service, "start_workflow_execution", insert)
        with pytest.raises(LimitExceeded, match=r"300 characters.*255"):
            await client.start("helper", "hi", session="s" * 300)
