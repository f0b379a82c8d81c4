"""The fake provider rejects what it claims to, and the SDKs' typed methods can read it."""

import json
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import anthropic
import openai
import pytest

from tests.models.servers import Answer, Call, FakeProvider

CHAT, RESPONSES, MESSAGES = "chat/completions", "responses", "messages"
USER = {"role": "user", "content": "Hi"}
TEXT = {"type": "text", "text": "Hi"}
USE = {"type": "tool_use", "id": "c", "name": "add", "input": {}}
RESULT = {"type": "tool_result", "tool_use_id": "c"}
THINKING = {"type": "thinking", "thinking": "Hm"}
ITEM = {"type": "function_call", "call_id": "c", "name": "add", "arguments": "{}"}
OUTPUT = {"type": "function_call_output", "call_id": "c", "output": ""}
REASONING = {"type": "reasoning", "id": "rs_1", "summary": []}
FOLLOWER = {**ITEM, "id": "fc_after_rs_1"}
TOOL = {"role": "tool", "tool_call_id": "c", "content": ""}


def said(*blocks, role="assistant"):
    return {"role": role, "content": list(blocks)}


def called(id="c", name="add", arguments="{}"):
    function = {"name": name, "arguments": arguments}
    return {"role": "assistant", "tool_calls": [{"id": id, "function": function}]}


def post(server, path, messages):
    body = {"model": "m", "max_tokens": 9, "store": False}
    body["input" if path == RESPONSES else "messages"] = messages
    with urlopen(Request(f"{server.url}/v1/{path}", json.dumps(body).encode())) as response:
        return response.status


@pytest.mark.parametrize(
    ("path", "messages", "problem"),
    [
        (CHAT, [called(), USER, TOOL], "call without a result"),
        (CHAT, [TOOL], "result without a call"),
        (CHAT, [called(id="x" * 41)], "invalid call id"),
        (CHAT, [called(), TOOL, called()], "duplicate call id"),
        (CHAT, [called(name="a.b")], "invalid tool name"),
        (CHAT, [called(arguments="")], "JSON object"),
        (CHAT, [called(), {**TOOL, "content": [{"type": "image_url"}]}], "not allowed here"),
        (CHAT, [said()], "empty"),
        (CHAT, [{**USER, "content": "\0"}], "NUL"),
        (RESPONSES, [ITEM], "call without a result"),
        (RESPONSES, [OUTPUT], "result without a call"),
        (RESPONSES, [REASONING, USER], "without its follower"),
        (RESPONSES, [FOLLOWER, OUTPUT], "required reasoning"),
        (RESPONSES, [REASONING, FOLLOWER, OUTPUT], "nothing is stored"),
        (RESPONSES, [{**REASONING, "encrypted_content": "x"}, FOLLOWER], "cannot be verified"),
        (MESSAGES, [said(USE), said(TEXT, RESULT, role="user")], "call without a result"),
        (MESSAGES, [said(RESULT, role="user")], "result without a call"),
        (MESSAGES, [said({**TEXT, "text": " "}), USER], "blank text"),
        (MESSAGES, [said(TEXT)], "final assistant"),
        (MESSAGES, [said(THINKING, TEXT), USER], "unsigned thinking"),
        (MESSAGES, [said({**THINKING, "signature": "x"}, TEXT), USER], "stale thinking"),
        (MESSAGES, [said(TEXT, THINKING), USER], "end with thinking"),
    ],
)
def test_a_bad_request_gets_a_400_and_takes_no_step(path, messages, problem):
    with FakeProvider("Ok", expect_rejections=True) as server:
        with pytest.raises(HTTPError, match="400") as caught:
            post(server, path, [USER, *messages])
        caught.value.close()
        assert post(server, path, [USER]) == 200
    [rejection] = server.rejections
    assert problem in rejection


def test_an_unexpected_rejection_fails_the_test():
    with (
        pytest.raises(AssertionError, match="no step left"),
        FakeProvider() as server,
        pytest.raises(HTTPError),
    ):
        post(server, CHAT, [USER])


def test_the_sdks_own_accumulators_read_the_streams(server):
    server.add(lambda _: Answer("Two words", [Call("add", {"a": 1})]))
    with openai.OpenAI() as client:
        with client.chat.completions.stream(model="m", messages=[USER]) as stream:
            message = stream.get_final_completion().choices[0].message
        events = list(client.responses.create(model="m", input=[USER], stream=True))
    with (
        anthropic.Anthropic() as client,
        client.messages.stream(model="m", messages=[USER], max_tokens=9) as stream,
    ):
        text, use = stream.get_final_message().content
    assert [message.content, events[-1].response.output_text, text.text] == ["Two words"] * 3
    assert json.loads(message.tool_calls[0].function.arguments) == use.input == {"a": 1}
