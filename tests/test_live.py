"""A real model through each API, with everything killed while it waits. Run by `make test-live`.

`PERDURE_LIVE_URL` is the root of a server that speaks Chat Completions, Responses and Messages.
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

# Temperature 0 does not settle a near tie between a call and text: llama.cpp's logits vary a little
# with how much of the prompt it had cached. So the request must leave a small model in no doubt,
# also under a chat template that shows it a list of content parts as Python source.
REQUEST = "Can you refund the order 'A42'?"


@pytest.fixture
def provider():
    """The variables that point both SDKs at the server."""
    if not (url := os.environ.get("PERDURE_LIVE_URL")):
        remedy = "Serve a model as the top of tests/test_live.py says, and set it to that address."
        pytest.fail(f"PERDURE_LIVE_URL is not set. {remedy}", pytrace=False)
    return {
        "OPENAI_BASE_URL": f"{url.rstrip('/')}/v1",
        "OPENAI_API_KEY": "not-a-real-key",
        "ANTHROPIC_BASE_URL": url,
        "ANTHROPIC_API_KEY": "not-a-real-key",
    }


@pytest.mark.parametrize("api", ["openai", "openai-responses", "anthropic"])
async def test_a_real_model_is_approved_after_a_total_crash(provider, api, tmp_path, store_url):
    server, ledger = ServerProcess(tmp_path / "server"), Ledger(tmp_path)
    env = provider | {
        "TEMPORAL_ADDRESS": server.address,
        "PERDURE_STORE": store_url,
        FOLDER: str(tmp_path),
        "REFUNDS_MODEL": f"{api}:{os.environ.get('PERDURE_LIVE_MODEL', 'local')}",
    }
    async with server, WorkerProcess("tests.crashes.refunds", env) as worker:
        async with await Client.connect(server.address, store=store_url) as client:
            reply = await client.start("support", REQUEST, session="alice")
            assert await reply.wait() == "parked", (await reply.result()).text

        worker.kill()
        server.kill()
        await server.start()
        await worker.start()

        async with await Client.connect(server.address, store=store_url) as client:
            [call] = await client.pending("alice")
            print(f"\n{api} asks: {call.name} {call.input}")
            assert not ledger.find("refund")
            reply = await client.reply("alice")
            await reply.confirm(call.id)
            assert await reply.wait() == "ended", "the model asked again"
            result, draft = await reply.result(), Draft()
            async for event in reply.events():
                draft.add(event)

    print(f"{api} answers: {result.text!r} ({result.usage})")
    assert [note.order for note in ledger.find("refund")] == ["A42"]
    assert result.finished_reason == "completed"
    assert result.text.strip()
    assert draft.text.endswith(result.text)
    assert result.usage.output_tokens > 0
