"""What an AG-UI page says of itself reaches the agent's code, apart from `metadata`."""

import json

from perdure import ToolContext, tool
from perdure.gateway.chat.ag_ui.input import AgUiRequest, read
from perdure.testing import call
from tests.support.common import agent

CONTEXT = [{"description": "Page", "value": "/orders/41"}, {"description": "Cart", "value": [1]}]
CONTEXT += [{"description": "Cut", "value": "\ud83d\0"}]
PAIRS = [("Page", "/orders/41"), ("Cart", "[1]"), ("Cut", "\ud83d\0")]


async def test_context_reaches_configure_and_a_sub_agents_tool_but_not_the_model(gateway, world):
    seen = []

    @tool(read_only=True)
    def look(ctx: ToolContext) -> str:
        seen.append((ctx.caller_context, ctx.metadata))
        return "Seen."

    def configure(base, ctx):
        seen.append((ctx.caller_context, ctx.metadata))
        return base

    clerk = agent(call("look"), "Found.", name="clerk", tools=[look])
    turns = (call("clerk", task="Look."), "Done.", "Again.")
    helper = agent(*turns, tools=[clerk.as_tool()], configure=configure)
    async with gateway(helper) as g:
        alice = await g.caller("alice", "user")
        for id, context in (("m1", CONTEXT), ("m2", None)):
            said = {"id": id, "role": "user", "content": "Hi"}
            body = {"threadId": world.session, "runId": id, "messages": [said], "context": context}
            sent = {"content": json.dumps(body), "headers": {"content-type": "application/json"}}
            assert "RUN_FINISHED" in (await alice.post("/v1/agents/helper/ag-ui", **sent)).text
    assert seen == [(PAIRS, {}), (PAIRS, {}), ([], {})]
    assert "orders/41" not in repr([(r.system_prompt, r.messages) for r in helper.model.requests])


def test_a_file_keeps_its_name():
    source = {"type": "data", "value": "YQ==", "mimeType": "text/csv"}
    part = {"type": "document", "source": source, "metadata": {"filename": "a.csv"}}
    said = {"id": "m", "role": "user", "content": [part]}
    request = AgUiRequest.model_validate({"threadId": "s", "runId": "r", "messages": [said]})
    assert read(request).message.content[0].name == "a.csv"
