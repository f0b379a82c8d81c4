"""Other people's clusters, and what shows in the web UI."""

import dataclasses
import json

from temporalio.api.common.v1 import Payload
from temporalio.api.sdk.v1 import WorkflowMetadata
from temporalio.client import Client as TemporalClient
from temporalio.contrib.pydantic import pydantic_data_converter
from temporalio.converter import PayloadCodec

from perdure import Client, ModelError, Worker
from perdure.testing import ScriptedModel, call
from tests.support.common import agent, parked_status, recorder, until
from tests.support.tls import TlsGateway


async def refund(client, session, text="Refund order 42"):
    async with Worker(client, [agent(call("pay", x="42"), "Done.", tools=[recorder()])], grace=0):
        reply = await client.start("helper", text, session=session)
        await reply.confirm((await reply.wait()).pending[0].id)
        return (await reply.result()).text


async def test_a_namespace_without_the_search_attributes_works(world):
    async with world.connect(await world.bare_namespace()) as client:
        assert await refund(client, world.session) == "Done."


class Reversing(PayloadCodec):
    async def encode(self, payloads):
        return [
            Payload(metadata={"encoding": b"reversed"}, data=p.SerializeToString()[::-1])
            for p in payloads
        ]

    async def decode(self, payloads):
        return [Payload.FromString(payload.data[::-1]) for payload in payloads]


async def test_a_users_own_client_keeps_its_converter_and_codec(world):
    converter = dataclasses.replace(pydantic_data_converter, payload_codec=Reversing())
    temporal = await TemporalClient.connect(world.address, data_converter=converter)
    async with world.connect(temporal) as client:
        assert await refund(client, world.session, "A private matter \ud800") == "Done."
    history = await temporal.get_workflow_handle(world.session).fetch_history()

    raw = b"".join(event.SerializeToString() for event in history.events)
    assert (b"private" in raw, b"etavirp" in raw) == (False, True)


async def test_tls_and_an_api_key_come_from_the_standard_settings(world, tmp_path, monkeypatch):
    async with TlsGateway(world.address, tmp_path) as gateway:
        settings = {
            "TEMPORAL_ADDRESS": gateway.address,
            "TEMPORAL_API_KEY": "a-temporal-api-key",
            "TEMPORAL_TLS_SERVER_CA_CERT_PATH": str(gateway.certificate),
            "TEMPORAL_TLS_SERVER_NAME": "localhost",
        }
        for name, value in (world.env | settings).items():
            monkeypatch.setenv(name, value)
        async with await Client.connect() as client:
            assert await refund(client, world.session) == "Done."
            assert client.temporal.api_key == "a-temporal-api-key"
        assert gateway.connections


async def test_a_run_reads_well_without_the_store(world):
    class Flaky(ScriptedModel):
        async def generate(self, request):
            if not self.requests:
                self.requests.append(request)
                raise ModelError("overloaded", retryable=True)
            async for chunk in super().generate(request):
                yield chunk

    asked = "Refund [this](http://127.0.0.1:9) `now`"
    model = Flaky([call("look", x="42"), call("pay", x="```\n# 42")], "Done.", name="gpt")
    tools = [recorder("look", read_only=True), recorder()]
    async with world.serve(agent(model=model, tools=tools, name=world.queue)) as client:
        reply = await client.start(world.queue, asked, session=world.session)
        await parked_status(client, world.session)
        handle = client.temporal.get_workflow_handle(world.session)
        metadata = await handle.query("__temporal_workflow_metadata", result_type=WorkflowMetadata)
        summary = await (await handle.describe()).static_summary()

        async def found(status):
            query = f"PerdureAgent = '{world.queue}' AND PerdureStatus = '{status}'"
            return [run.id async for run in client.temporal.list_workflows(query)]

        assert await until(lambda: found("waiting_for_approval")) == [world.session]
        await reply.confirm("call_2")
        assert await until(lambda: found("completed")) == [world.session]
        events = (await handle.fetch_history()).events

    scheduled = [e for e in events if e.HasField("activity_task_scheduled_event_attributes")]
    assert summary == f"{world.queue}: `` {asked} ``"
    assert [json.loads(e.user_metadata.summary.data) for e in scheduled] == [
        *["ask gpt"] * 2,
        'request look `{"x": "42"}`',
        *[f'{verb} pay ```` {{"x": "```\\n# 42"}} ````' for verb in ("request", "run approved")],
        "ask gpt",
    ]
    for part in ("Waiting for approval", "with ```` {", "signal `confirm`", '"call_id": "call_2"'):
        assert part in metadata.current_details
    raw = b"".join(event.SerializeToString() for event in events)
    assert all(part in raw for part in (b"overloaded", b"did 42", b"Done."))
