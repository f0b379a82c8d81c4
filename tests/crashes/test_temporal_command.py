"""The whole contract from a shell: no Python client, and no access to the store."""

import asyncio
import json
import shlex

from perdure.embedded.binary import temporal_binary
from tests.chaos.ledger import FOLDER, Ledger
from tests.support.common import until
from tests.support.processes import ServerProcess, WorkerProcess


async def test_the_temporal_command_drives_a_reply_through_a_total_crash(tmp_path, store_url):
    server, ledger = ServerProcess(tmp_path / "server"), Ledger(tmp_path)
    env = {"TEMPORAL_ADDRESS": server.address, "PERDURE_STORE": store_url, FOLDER: str(tmp_path)}

    async def workflow(command):
        arguments = ["workflow", *shlex.split(command), "--address", server.address, "-o", "json"]
        process = await asyncio.create_subprocess_exec(
            await temporal_binary(), *arguments, stdout=asyncio.subprocess.PIPE
        )
        output, _ = await process.communicate()
        assert process.returncode == 0
        return output

    async def parked():
        [status] = json.loads(await workflow("query -w alice --name status"))["queryResult"]
        return status if status["status"] == "parked" else None

    async with server, WorkerProcess("tests.crashes.refunds", env) as worker:
        await workflow(
            """start -w alice --type Reply --task-queue perdure --fail-existing
            -i '{"agent": "support", "input": "Refund order 42"}'"""
        )
        before = await until(parked)
        assert [(c["id"], c["name"], c["state"]) for c in before["pending"]] == [
            ("call_1", "refund", "asking")
        ]

        worker.kill()
        server.kill()
        await server.start()
        await worker.start()

        assert await parked() == before
        assert not ledger.find("refund")
        await workflow(
            """signal -w alice --name confirm -i '{"call_id": "call_1", "confirmed": true}'"""
        )
        result = json.loads(await workflow("result -w alice"))["result"]

    assert (result["finished_reason"], result["text"]) == ("completed", "Refunded.")
    assert [note.order for note in ledger.find("refund")] == ["42"]
