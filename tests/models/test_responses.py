"""The Responses API: items that must go back whole, or not at all."""

import pytest

from tests.models.servers import Answer, Call, Raw
from tests.models.support import HELLO, ask, assistant, streamed_or_not

API = "openai-responses"
THOUGHTFUL = Answer("Adding.", [Call("add", {"a": 1})], thinking="A sum.")


def item_event(stage, item, **fields):
    return {"type": f"response.output_item.{stage}", "item": item, **fields}


def completed(*output):
    return {"type": "response.completed", "response": {"output": list(output)}}


@streamed_or_not
async def test_items_are_replayed_whole_and_nothing_is_stored(server, make, stream):
    text = [{"type": "output_text", "text": "Adding.", "annotations": []}]
    message = {"type": "message", "role": "assistant", "phase": "commentary", "content": text}
    call = {"type": "function_call", "call_id": "c", "name": "add", "arguments": "{}"}
    reasoning = {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "secret"}
    items = [reasoning, {**message, "id": "msg_after_rs_1"}, {**call, "id": "fc_1", "async": False}]
    events = [*(item_event("done", item) for item in items), completed(*items)]
    server.add(Raw(events if stream else {"status": "completed", "output": items}), "Ok")
    blocks = (await ask(make(API, stream=stream))).answered
    await ask(make(API, store=True), HELLO, assistant(*blocks))

    first, second = server.requests
    assert (first.body["store"], first.body["tools"][0]["strict"]) == (False, False)
    assert second.messages[1:4] == items


@pytest.mark.parametrize(
    ("kept", "name", "types"),
    [
        (slice(None), "fake", ["reasoning", "message", "function_call"]),
        (slice(None), "another", ["message", "function_call"]),
        (slice(1, None), "fake", ["message", "function_call"]),
        (slice(0, 1), "fake", []),
    ],
)
async def test_reasoning_and_ids_go_back_only_with_an_intact_turn(server, make, kept, name, types):
    server.add(THOUGHTFUL, "Ok")
    blocks = (await ask(make(API))).answered
    await ask(make(API, name), HELLO, assistant(*blocks[kept]))
    items = server.requests[1].messages[1:-1]
    assert [item["type"] for item in items] == types
    assert all(("id" in item) == ("reasoning" in types) for item in items)
    phases = {item.get("phase") for item in items if item["type"] == "message"}
    assert phases <= {"commentary" if name == "fake" else None}


async def test_reasoning_whose_follower_was_interrupted_is_left_out(server, make):
    server.add(THOUGHTFUL, "Ok")
    thinking = (await ask(make(API))).blocks[0]
    await ask(make(API), HELLO, assistant(thinking, "Add"), HELLO)
    assert [item["role"] for item in server.requests[1].messages] == ["user", "assistant", "user"]


async def test_reasoning_with_no_content_is_shown_but_not_replayed(server, make):
    summary = [{"type": "summary_text", "text": text} for text in ("One.", "Two.")]
    reasoning = {"type": "reasoning", "id": "rs_1", "summary": summary}
    message = {"type": "message", "id": "msg_after_rs_1", "content": [{"text": "Hi"}]}
    delta = {"type": "response.reasoning_summary_text.delta", "item_id": "rs_1"}
    part = {"type": "response.reasoning_summary_part.added", "item_id": "rs_1", "summary_index": 1}
    events = [{**delta, "delta": "One."}, part, {**delta, "delta": "Two."}]
    server.add(Raw([*events, completed(reasoning, message)]), "Ok")
    outcome = await ask(make(API))
    await ask(make(API), HELLO, assistant(*outcome.blocks), HELLO)
    assert (outcome.thinking, outcome.text) == ("One.\n\nTwo.", "Hi")
    assert "rs_1" not in str(server.requests[1].messages)


async def test_a_stream_without_indexes_or_item_ids(server, make):
    calls = [
        {"type": "function_call", "call_id": f"c{n}", "name": "add", "arguments": f'{{"a":{n}}}'}
        for n in (1, 2)
    ]
    events = []
    for call in calls:
        events.append(item_event("added", {**call, "arguments": ""}))
        events.append(
            {"type": "response.function_call_arguments.delta", "delta": call["arguments"]}
        )
    server.add(Raw([*events, *(item_event("done", call) for call in calls), completed(*calls)]))
    outcome = await ask(make(API))
    assert [(call.id, call.input) for call in outcome.calls] == [
        ("c1", '{"a":1}'),
        ("c2", '{"a":2}'),
    ]


async def test_a_response_that_used_up_its_limit_counts_as_cut_off(server, make):
    server.add(Answer("Whole", usage=(10, 15)), Answer("The total is $1", usage=(10, 16)))
    model = make("openai-responses", max_output_tokens=16)
    assert [(await ask(model)).stop for _ in range(2)] == [None, "length"]
