"""Each feature, driven by a plain Temporal client, across a SIGKILL of its worker."""

import pytest

from perdure import MCPServer
from perdure.testing import call
from tests.support.common import agent, parked_status, results_of, until
from tests.support.processes import WorkerProcess
from tests.toolsets.mcp_server import Rig


class Stage:
    def __init__(self, world, client, worker, folder, rig):
        self.world, self.client, self.worker = world, client, worker
        self.folder, self.rig = folder, rig

    async def park(self, agent, input="go"):
        """Start a reply, and return its handle and the call that it parks on."""
        handle = await self.client.temporal.start_workflow(
            "Reply",
            {"agent": agent, "input": input},
            id=f"{self.world.session}-{agent}",
            task_queue=self.world.queue,
        )
        [waiting] = (await parked_status(self.client, handle.id))["pending"]
        return handle, {"call_id": waiting["id"], "confirmed": True}

    async def restart(self):
        self.worker.kill()
        await self.worker.start()

    @property
    def paid(self):
        ledger = self.folder / "paid"
        return sorted(ledger.read_text().split()) if ledger.exists() else []


@pytest.fixture
async def stage(world, tmp_path):
    (tmp_path / "mcp").mkdir()
    env = world.env | {"FOLDER": str(tmp_path)}
    with Rig(tmp_path / "mcp") as rig:
        async with (
            WorkerProcess("tests.crashes.feature_app", env, heartbeat_timeout=2) as worker,
            world.connect() as client,
        ):
            yield Stage(world, client, worker, tmp_path, rig)


async def test_steering_and_queueing(stage):
    handle, approval = await stage.park("talker")
    await handle.signal("message", {"input": "queued", "on_busy": "queue"})
    await handle.signal("message", {"input": "steer", "id": "m"})
    await stage.restart()
    await handle.signal("message", {"input": "steer", "id": "m"})
    await handle.signal("confirm", approval)
    assert (await handle.result())["text"] == "re steer"

    async def texts():
        texts = [message.text for message in await stage.client.history(handle.id)]
        return texts[-1] == "re queued" and texts

    assert await until(texts) == ["go", "re steer", "steer", "queued", "re queued"]


async def test_deadline(stage):
    handle = await stage.client.temporal.start_workflow(
        "Reply", {"agent": "hasty"}, id=stage.world.session, task_queue=stage.world.queue
    )
    await until(lambda: stage.client.calls(handle.id))
    await stage.restart()
    assert "confirm_timeout" in (await handle.result())["text"]
    assert stage.paid == []


async def test_sub_agent_typed_output_budget_and_workspace(stage):
    parked = [await stage.park(name) for name in ("boss", "typed", "thrifty", "coder")]
    await stage.restart()
    for handle, approval in parked:
        await handle.signal("confirm", approval)
    boss, typed, thrifty, _ = [await handle.result() for handle, _ in parked]

    assert boss["text"] == "paid clerk"
    assert typed["output"] == {"cents": 5}
    assert thrifty["finished_reason"] == "exceed_token_budget"
    assert (stage.folder / "note").read_text() == "one\ntwo\n"
    assert stage.paid == ["clerk", "thrifty", "typed"]


async def test_an_mcp_call_under_way_is_not_sent_again(stage):
    handle, approval = await stage.park("remote", "append_and_wait")
    await handle.signal("confirm", approval)
    await until(lambda: stage.rig.ledger)
    await stage.restart()

    assert "may or may not" in (await handle.result())["text"]
    assert len(stage.rig.ledger) == 1


async def test_an_mcp_tool_that_has_gone_is_an_error_and_the_reply_replays(stage):
    stage.rig.offer("passing")
    handle, approval = await stage.park("remote", "passing")
    stage.rig.offer()
    await stage.restart()
    await handle.signal("confirm", approval)

    assert "no tool 'passing'" in (await handle.result())["text"]
    assert stage.rig.ledger == []


async def test_from_python_an_mcp_error_comes_once_and_a_dead_server_is_reconnected(
    world, tmp_path
):
    with Rig(tmp_path) as rig:
        rig.start_http()
        turns = (call("append_and_fail", text="a"), call("append", text="b"), "Done.")
        async with world.serve(agent(*turns, tools=[MCPServer.http(rig.url)])) as client:
            reply = await client.start("helper", "go", session=world.session)
            await reply.confirm((await reply.wait()).pending[0].id)
            [waiting] = (await reply.wait()).pending
            rig.kill()
            rig.start_http()
            await reply.confirm(waiting.id)
            await reply.result()
            results = await results_of(client, world.session)

        assert [result.state for result in results.values()] == ["error", "success"]
        assert len(rig.ledger) == 2
