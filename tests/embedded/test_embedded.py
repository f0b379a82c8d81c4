"""The embedded server's life."""

import subprocess
from datetime import timedelta

import httpx2
import psutil
import pytest
from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest

from perdure import Client, ServerUnavailable, local
from perdure.embedded.binary import temporal_binary
from perdure.embedded.server import embedded_server, is_running
from perdure.embedded.server_record import read_record
from perdure.testing import call
from tests.support.common import agent, recorder, until
from tests.support.forking import Forked

OWNER = """
import asyncio
from perdure.embedded.server import embedded_server
async def main():
    async with embedded_server():
        print("up", flush=True)
        await asyncio.sleep(120)
asyncio.run(main())
"""


async def test_users_share_one_server_which_outlives_its_starter_but_not_the_last(tmp_path):
    home = tmp_path / "home"
    owner = Forked(["-c", OWNER], stdout=subprocess.PIPE)
    with owner.stdout:
        try:
            assert owner.stdout.readline() == b"up\n"
            started = read_record(home)
            async with embedded_server() as joined:
                owner.kill()
                owner.wait()
                async with await Client.connect() as client, httpx2.AsyncClient() as http:
                    request = DescribeNamespaceRequest(namespace="default")
                    found = await client.temporal.workflow_service.describe_namespace(request)
                    assert "<html" in (await http.get(joined.ui)).text
        finally:
            owner.kill()

    assert joined == started
    assert found.config.workflow_execution_retention_ttl.ToTimedelta() == timedelta(days=30)
    await until(lambda: not (is_running(home) or psutil.pid_exists(started.pid)))


async def test_a_reply_parked_in_one_local_block_goes_on_in_the_next():
    pay = recorder()
    helper = agent(call("pay"), "Done.", tools=[pay])
    async with local(helper) as client:
        await (await client.start("helper", "go", session="alice")).wait()
    async with local(helper) as client:
        reply = await client.reply("alice")
        await reply.confirm("call_1")
        assert ((await reply.result()).text, len(pay.runs)) == ("Done.", 1)


async def test_local_starts_no_server_where_an_address_is_set(world, tmp_path, monkeypatch):
    for name, value in world.env.items():
        monkeypatch.setenv(name, value)
    async with local(agent("Hi.")) as client:
        await (await client.start("helper", "hi")).result()
    assert read_record(tmp_path / "home") is None


async def test_the_server_is_installed_on_first_use(tmp_path, monkeypatch):
    monkeypatch.setattr("perdure.embedded.binary.user_cache_path", lambda name: tmp_path / name)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("PERDURE_TEMPORAL_BIN", raising=False)
    binary = await temporal_binary()

    assert binary.is_relative_to(tmp_path)
    assert b"Server" in subprocess.check_output([binary, "--version"])


@pytest.mark.parametrize(
    ("script", "why"), [(None, "not a program"), ("echo out of tea; exit 1", "out of tea")]
)
async def test_a_server_that_cannot_start_says_why(tmp_path, monkeypatch, script, why):
    program = tmp_path / "temporal"
    if script:
        program.write_text(f"#!/bin/sh\n{script}\n")
        program.chmod(0o755)
    monkeypatch.setenv("PERDURE_TEMPORAL_BIN", str(program))
    with pytest.raises(ServerUnavailable, match=why):
        async with embedded_server():
            pass
