"""Which failures of the workspace, skill and MCP tools are doubts, and whom those hold."""

import json

import pytest

from perdure import MCPServer, Skills, workspace_tools
from perdure.testing import call
from tests.support.common import agent, both_stores, results_of, until
from tests.support.processes import WorkerProcess
from tests.toolsets.mcp_server import Rig

HANG = "echo ran >> ledger; sleep 600"


def coder(folder, *turns, tools=()):
    tools = [*workspace_tools(), *tools]
    return agent(*turns, tools=tools, working_directories=[folder], mode="bypass")


@pytest.fixture
def rig(tmp_path):
    with Rig(tmp_path) as rig:
        rig.start_http()
        yield rig


async def test_an_ordinary_failure_is_for_the_user_and_asks_nobody(world, tmp_path):
    (tmp_path / "SKILL.md").write_text("---\nname: tea\ndescription: Tea.\n---\nBoil.")
    failures = [
        (call("read", path="gone"), f"No such file or directory: {tmp_path}/gone."),
        (call("edit", path="gone", old_text="a", new_text="b"), "No such file"),
        (call("edit", path="SKILL.md", old_text="Coffee", new_text="b"), "old_text is not in"),
        (call("write", path="SKILL.md/a", content=""), "Not a directory"),
        (call("write", path="SKILL.md/a", content=""), "Not a directory"),
        (call("grep", pattern="("), "The pattern is not"),
        (call("shell", command="echo timed out; exit 2"), "timed out\n[Exit code 2]"),
        (call("shell", command="echo timed out; exit 2"), "timed out\n[Exit code 2]"),
        (call("load_skill", name="coffee"), "There is no skill"),
        (call("read_skill_file", name="tea", path="gone"), "No such file"),
    ]
    turns = [turn for turn, _ in failures]
    async with world.serve(coder(tmp_path, *turns, "Done.", tools=[Skills(tmp_path)])) as client:
        reply = await client.start("helper", "go")
        assert not (await reply.wait()).pending
        results = (await results_of(client, reply.session)).values()
        assert await client.unsettled(reply.session) == []
    for result, (_, start) in zip(results, failures, strict=True):
        assert (result.state, result.private, result.text[: len(start)]) == ("error", None, start)


async def test_a_command_that_timed_out_holds_only_itself(world, tmp_path):
    turns = [
        call("shell", command="sleep 600", timeout=0.1),
        call("shell", command="echo other"),
        call("write", path="note", content=""),
        call("shell", command=" sleep  600", timeout=900),
    ]
    async with world.serve(coder(tmp_path, *turns)) as client:
        reply = await client.start("helper", "go")
        [held] = (await reply.wait()).pending
        [doubt] = await client.unsettled(reply.session)
        results = (await results_of(client, reply.session)).values()
    assert [result.state for result in results] == ["error", "success", "success"]
    assert json.loads(held.input)["timeout"] == 900
    assert [one.id for one in held.held_by] == [doubt.id]
    assert "ended after 0.1 s" in doubt.cause


async def test_an_interrupted_command_is_in_doubt(world, tmp_path):
    async with world.serve(coder(tmp_path, call("shell", command=HANG))) as client:
        reply = await client.start("helper", "go")
        await until((tmp_path / "ledger").exists)
        await client.interrupt(reply.session)
        await reply.wait()
        assert [one.name for one in await client.unsettled(reply.session)] == ["shell"]


@both_stores
async def test_a_command_that_lost_its_worker_holds_only_itself(world, tmp_path):
    ledger, env = tmp_path / "ledger", world.env | {"FOLDER": str(tmp_path)}
    async with (
        WorkerProcess("tests.toolsets.shell_app", env, heartbeat_timeout=2) as worker,
        world.connect() as client,
    ):
        reply = await client.start("coder", "go")
        await until(lambda: ledger.exists() and ledger.read_text())
        worker.kill()
        await worker.start()
        [held] = (await reply.wait()).pending
    assert [one.status for one in held.held_by] == ["in_doubt"]
    assert ledger.read_text() == "ran\nother\n"


async def test_a_servers_error_is_private_and_masked_and_no_doubt(world, rig):
    failing = call("append_and_fail", text="timed out: postgresql://app:SECRET@db")
    turns = [failing, failing, call("refuse"), call("refuse"), "Done."]
    async with world.serve(agent(*turns, tools=[MCPServer.http(rig.url)], mode="bypass")) as client:
        reply = await client.start("helper", "go")
        assert not (await reply.wait()).pending
        results = list((await results_of(client, reply.session)).values())
        assert await client.unsettled(reply.session) == []
    assert [(result.state, result.private) for result in results] == [("error", True)] * 4
    assert results[0].text == "timed out: postgresql://app:***@db"


@pytest.mark.parametrize("name", ["append_and_wait", "put"])
async def test_a_call_that_a_server_does_not_answer_holds_the_next(world, rig, name):
    """The server marks `put` as idempotent."""
    server = MCPServer.http(rig.url, trusted=True, timeout=0.2)
    turns = [call(name, text="slow"), call(name, text="again")]
    async with world.serve(agent(*turns, tools=[server], mode="bypass")) as client:
        reply = await client.start("helper", "go")
        [held] = (await reply.wait()).pending
    assert [json.loads(one.input) for one in held.held_by] == [{"text": "slow"}]
    assert "again" not in rig.ledger
