"""The store or the server fails while a tool runs."""

import asyncio
import resource
import sqlite3
import sys
from contextlib import closing, contextmanager

import pytest

from perdure.contracts.internal import LEASES_PER_HEARTBEAT_TIMEOUT
from tests.chaos.plans import use
from tests.chaos.traps import HOLD
from tests.crashes.rig import HEARTBEAT_TIMEOUT, PATIENT, open_rig
from tests.support.common import both_executions, until
from tests.support.processes import ServerProcess


async def finish_tool_during(rig, outage):
    rig.traps.set("effect", HOLD)
    await rig.begin([use("wire")])
    await rig.reached("effect")
    with outage():
        rig.traps.remove("effect")
        # It says so after two seconds, by when a silent worker would have lost its work.
        await until(lambda: "Waiting for it" in rig.worker.log)
        assert "TOOL_RESULT_END" not in [event.type for event in rig.watched.steady]

    results = await rig.finish()

    [entry] = rig.entries("wire")
    assert results["wire"].text == f"receipt:{entry.mark}"


@both_executions
async def test_a_result_waits_for_a_locked_store(rig, tmp_path):
    @contextmanager
    def locked():
        with closing(sqlite3.connect(tmp_path / "store.db", timeout=30)) as connection:
            connection.execute("BEGIN IMMEDIATE")
            yield

    await finish_tool_during(rig, locked)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can limit another process")
async def test_a_result_waits_for_a_full_store(rig, tmp_path):
    @contextmanager
    def full():
        pid, size = rig.worker.pid, (tmp_path / "store.db-wal").stat().st_size
        before = resource.prlimit(pid, resource.RLIMIT_FSIZE)
        resource.prlimit(pid, resource.RLIMIT_FSIZE, (size, before[1]))
        yield
        resource.prlimit(pid, resource.RLIMIT_FSIZE, before)

    await finish_tool_during(rig, full)


@both_executions
@pytest.mark.parametrize("store_url", ["postgres"], indirect=True)
async def test_a_result_waits_for_a_store_that_is_down(rig, postgres):
    @contextmanager
    def down():
        postgres.stop()
        try:
            yield
        finally:
            postgres.start()

    await finish_tool_during(rig, down)


@pytest.fixture
async def server(tmp_path):
    async with ServerProcess(tmp_path / "server") as server:
        yield server


@pytest.fixture
async def exposed(server, tmp_path, store_url, execution):
    """A rig on a server that may be killed."""
    async with open_rig(tmp_path, server.address, store_url, execution) as rig:
        rig.traps.set("effect", HOLD)
        yield rig


@both_executions
async def test_a_tool_that_finishes_while_the_server_is_down_keeps_its_result(exposed, server):
    await exposed.begin([use("wire")], **PATIENT)
    await exposed.reached("effect")
    server.kill()
    exposed.traps.remove("effect")
    await exposed.seen("TOOL_RESULT_END")
    await server.start()

    assert (await exposed.finish())["wire"].state == "success"
    assert len(exposed.entries("wire")) == 1


async def test_a_tool_runs_on_through_a_restart_within_the_heartbeat_timeout(exposed, server):
    await exposed.begin([use("wire")], **PATIENT)
    await exposed.reached("effect")
    server.kill()
    await server.start()
    exposed.traps.remove("effect")

    assert (await exposed.finish())["wire"].state == "success"
    assert len(exposed.entries("wire")) == 1


async def test_a_restart_that_outlasts_the_heartbeat_timeout_makes_no_unknown_outcome(
    exposed, server
):
    await exposed.begin([use("mail")])
    await exposed.reached("effect")
    await exposed.add_worker()
    server.kill()
    # By then the SDK itself has given the attempt up, so no heartbeat can save it.
    await asyncio.sleep(HEARTBEAT_TIMEOUT * LEASES_PER_HEARTBEAT_TIMEOUT + 7)
    await server.start()
    run = exposed.client.temporal.get_workflow_handle(exposed.session)

    async def is_tried_again():
        [pending] = (await run.describe()).raw_description.pending_activities
        return pending.attempt > 1 and pending.HasField("last_started_time")

    await until(is_tried_again)
    exposed.traps.remove("effect")

    assert (await exposed.finish())["mail"].state == "success"
    assert len(exposed.entries("mail")) == 1
