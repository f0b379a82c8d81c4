"""While Temporal or the store is down, a request gets 503 and is not kept waiting."""

import asyncio
import signal
from datetime import timedelta

import pytest

from perdure.temporal import api as temporal_api
from tests.gateway.conftest import gateway_on
from tests.gateway.shop import outcome
from tests.support.common import until
from tests.support.temporal_server import TemporalServer

HELLO = {"agent": "shop", "input": "Hello"}


async def test_a_frozen_temporal(world, monkeypatch, caplog):
    # Now only the gateway can end the wait.
    monkeypatch.setattr(temporal_api, "RPC_TIMEOUT", timedelta(minutes=10))
    async with (
        TemporalServer() as server,
        world.connect(server.address) as client,
        gateway_on(client, agents=["shop"]) as g,
    ):
        alice, admin = await g.caller("alice", "user"), await g.caller("adam", "admin")
        server.freeze()
        sent, ready, admins = await asyncio.gather(
            alice.post("/v1/sessions/s/messages", json=HELLO),
            alice.get("/readyz"),
            admin.post("/v1/sessions/t/messages", json=HELLO),
        )
        assert outcome(sent) == outcome(ready) == (503, "server_unavailable")
        assert sent.headers["retry-after"] and server.address not in sent.text + ready.text
        assert server.address in admins.json()["detail"]
        reference = sent.json()["detail"].rpartition("Reference: ")[2]
        (line,) = (line for line in caplog.messages if reference in line)
        assert server.address in line
        assert outcome(await alice.get("/healthz")) == outcome(await alice.get("/v1/agents")) == 200

        server.process.send_signal(signal.SIGCONT)
        await until(lambda: is_ready(alice))


@pytest.mark.parametrize("store_url", ["postgres"], indirect=True)
async def test_a_store_that_is_down(world, postgres):
    async with world.connect() as client, gateway_on(client) as g:
        alice = await g.caller("alice", "user")
        client._store._patience = 600  # so that only the gateway can end the wait
        postgres.stop()
        try:
            answers = await asyncio.gather(alice.get("/v1/sessions"), alice.get("/readyz"))
        finally:
            postgres.start()
        for answer in answers:
            assert outcome(answer) == (503, "store_unavailable")
            assert str(postgres.port) not in answer.text
        await until(lambda: is_ready(alice))
        assert outcome(await alice.get("/v1/sessions")) == 200


async def is_ready(http):
    return (await http.get("/readyz")).status_code == 200
