"""A turn with thinking, a provider's tool and a call of ours outlives its worker."""

from tests.models import dialects, wire
from tests.models.servers import APIS, Answer, Call, FakeProvider, HttpError, Raw
from tests.support.processes import WorkerProcess

THOUGHT = Answer(thinking="Look it up.", calls=[Call("add", {"a": 1})])


def rich_turn(request):
    whole, _ = dialects.RENDER[request.api](THOUGHT, request.body)
    if request.api == "anthropic":
        thinking, use = whole["content"]
        return wire.message(thinking, wire.SEARCH, wire.FOUND, use, stop_reason="tool_use")
    if request.api == "openai-responses":
        reasoning, call = whole["output"]
        return wire.response(reasoning, wire.WEB | {"id": f"ws_after_{reasoning['id']}"}, call)
    ran = {"index": 0, "type": "web_search", "arguments": "{}", "output": "Found."}
    return Raw([wire.chunk("tool_calls", **whole["choices"][0]["message"], executed_tools=[ran])])


def kinds_sent(request):
    if request.api == "anthropic":
        return [block["type"] for block in request.messages[1]["content"]]
    if request.api == "openai-responses":
        return [item["type"] for item in request.messages[1:-1]]
    return sorted(request.messages[1])


async def test_it_goes_back_as_its_provider_requires_and_another_accepts_it(world):
    expected = {
        "openai": ["content", "reasoning_content", "role", "tool_calls"],
        "openai-responses": ["reasoning", "web_search_call", "function_call"],
        "anthropic": ["thinking", "server_tool_use", "web_search_tool_result", "tool_use"],
    }
    with FakeProvider(rich_turn, rich_turn, rich_turn, lambda _: "Ok") as server:
        worker = WorkerProcess("tests.crashes.provider_app", world.env | server.env)
        async with world.connect() as client, worker:
            replies = [await client.start(api, "Go.") for api in APIS]
            waiting = [(await reply.wait()).pending[0] for reply in replies]
            worker.kill()
            await worker.start()

            for api, reply, call in zip(APIS, replies, waiting, strict=True):
                server.script.extendleft(["Done.", HttpError(401)])
                await reply.confirm(call.id)
                assert (await reply.result()).text == "Done."
                own, other = server.requests[-2:]
                assert (own.api, kinds_sent(own)) == (api, expected[api])
                assert other.api != api and [*other.results.values()] == ["2"]
                assert "web_search ran" in "".join(other.texts("assistant"))
                [_, message] = await client.history(reply.session)
                types = [block.type for block in message.content]
                assert types == ["thinking", "provider_tool", "tool_call", "tool_result", "text"]
