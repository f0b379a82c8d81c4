"""A real model through both SDKs, with everything killed while it waits. Run by `make test-live`.

`PERDURE_LIVE_URL` is the root of a server that speaks Chat Completions and Anthropic Messages.
llama.cpp is one, given a model whose chat template supports tools:

    llama-server -m MODEL.gguf --jinja --temp 0 --host 127.0.0.1 --port 8080
    PERDURE_LIVE_URL=http://127.0.0.1:8080 make test-live

`PERDURE_LIVE_MODEL` names the model, for a server that has several.
"""

import os

import pytest

from perdure import Client, Draft
from tests.chaos.ledger import FOLDER, Ledger
from tests.support.processes import ServerProcess, WorkerProcess

pytestmark = [pytest.mark.live, pytest.mark.timeout(600)]


@pytest.fixture
def url():
    if not (url := os.environ.get("PERDURE_LIVE_URL")):
        remedy = "Serve a model as the top of tests/test_live.py says, and set it to that address."
        pytest.fail(f"PERDURE_LIVE_URL is not set. {remedy}", pytrace=False)
    return url.rstrip("/")


@pytest.mark.parametrize("sdk", ["openai", "anthropic"])
async def test_a_real_model_is_approved_after_a_total_crash(url, sdk, tmp_path, store_url):
    server, ledger = ServerProcess(tmp_path / "server"), Ledger(tmp_path)
    env = {
        "TEMPORAL_ADDRESS": server.address,
        "PERDURE_STORE": store_url,
        FOLDER: str(tmp_path),
        "REFUNDS_MODEL": f"{sdk}:{os.environ.get('PERDURE_LIVE_MODEL', 'local')}",
        "OPENAI_BASE_URL": f"{url}/v1",
        "OPENAI_API_KEY": "not-a-real-key",
        "ANTHROPIC_BASE_URL": url,
        "ANTHROPIC_API_KEY": "not-a-real-key",
    }
    async with server, WorkerProcess("tests.crashes.refunds", env) as worker:
        async with await Client.connect(server.address, store=store_url) as client:
            reply = await client.start("support", "Please refund the order 'A42'.", session="alice")
            assert await reply.wait() == "parked", (await reply.result()).text

        worker.kill()
        server.kill()
        await server.start()
        await worker.start()

        async with await Client.connect(server.address, store=store_url) as client:
            [call] = await client.pending("alice")
            print(f"\n{sdk} asks: {call.name} {call.input}")
            assert not ledger.find("refund")
            reply = await client.reply("alice")
            await reply.confirm(call.id)
            assert await reply.wait() == "ended", "the model asked again"
            result, draft = await reply.result(), Draft()
            async for event in reply.events():
                draft.add(event)

    print(f"{sdk} answers: {result.text!r} ({result.usage})")
    assert [note.order for note in ledger.find("refund")] == ["A42"]
    assert result.finished_reason == "completed"
    assert result.text.strip()
    assert draft.text.endswith(result.text)
    assert result.usage.output_tokens > 0
