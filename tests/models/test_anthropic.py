"""The Messages API: signed thinking, paused turns and its own stop reasons."""

import pytest

from perdure.core.messages import Msg
from perdure.models import ToolSchema
from perdure.models.anthropic.messages_reader import MAX_PAUSES
from tests.models.servers import Answer, Call, Raw
from tests.models.support import (
    ADD,
    HELLO,
    ask,
    assistant,
    call,
    failure,
    result,
    streamed_or_not,
)

API = "anthropic"
SEARCH = {"type": "web_search_20250305", "name": "web_search"}


def thoughts(request):
    blocks = [block for message in request.messages for block in message["content"]]
    return [block["thinking"] for block in blocks if block["type"] == "thinking"]


def stream(*blocks, **ending):
    """Each block is given as how it starts, then its deltas."""
    events = [{"type": "message_start", "message": {"usage": {"input_tokens": 10}}}]
    for index, (start, *deltas) in enumerate(blocks):
        events.append({"type": "content_block_start", "index": index, "content_block": start})
        events += [{"type": "content_block_delta", "index": index, "delta": d} for d in deltas]
        events.append({"type": "content_block_stop", "index": index})
    events.append({"type": "message_delta", "delta": ending, "usage": {"output_tokens": 5}})
    return Raw([*events, {"type": "message_stop"}])


async def think(server, model, *texts, opening=HELLO, blocks=(), **fields):
    """Run one tool step for each text, and return all the blocks."""
    for text in texts:
        server.add(Answer(calls=[Call("add")], thinking=text))
        blocks = [*blocks, *(await ask(model, opening, assistant(*blocks), **fields)).answered]
    return blocks


@streamed_or_not
async def test_thinking_is_replayed_in_order_even_when_empty(server, make, stream):
    await think(server, make(API, stream=stream), "one", "", "three", "four")
    assert thoughts(server.requests[-1]) == ["one", "", "three"]


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("fake", {"system_prompt": "Be kind."}),
        ("fake", {"tools": [ADD, ToolSchema("sub", "", {"type": "object"})]}),
        ("fake", {"opening": Msg(content="A summary")}),
        ("another", {}),
    ],
)
async def test_stale_thinking_is_left_out_and_new_thinking_kept(server, make, name, change):
    old = await think(server, make(API), "old", "older")
    await think(server, make(API, name), "new", "newer", blocks=old, **change)
    assert thoughts(server.requests[-1]) == ["new"]


@pytest.mark.parametrize(
    ("position", "change", "kept"),
    [(2, {"output": "edited"}, ["one"]), (3, {"thinking": "edited"}, ["one"])],
)
async def test_an_edit_spoils_only_the_thinking_after_it(server, make, position, change, kept):
    model = make(API)
    blocks = await think(server, model, "one", "two", "three")
    blocks[position] = blocks[position].but(**change)
    await think(server, model, "four", blocks=blocks)
    assert thoughts(server.requests[-1]) == kept


async def test_redacted_thinking_is_replayed_and_unsigned_thinking_is_not(server, make):
    redacted = {"type": "redacted_thinking", "data": "opaque"}
    unsigned = {"type": "thinking", "thinking": "Hm", "signature": ""}
    use = {"type": "tool_use", "id": "c1", "name": "add"}  # llama.cpp sends no input here
    delta = {"type": "input_json_delta", "partial_json": '{"a": 1}'}
    server.add(stream([redacted], [unsigned], [use, delta], stop_reason="tool_use"), "Ok")
    model = make(API)
    await ask(model, HELLO, assistant(*(await ask(model)).answered))
    assert server.requests[1].messages[1]["content"] == [redacted, {**use, "input": {"a": 1}}]


async def test_thinking_makes_room_and_is_never_forced(server, make):
    server.add("Ok")
    model = make(API, thinking={"type": "enabled", "budget_tokens": 50_000}, tools=[SEARCH])
    await ask(model, tool_choice="add", is_summary=True)
    [sent] = server.requests
    assert (sent.body["tool_choice"], sent.body["max_tokens"]) == ({"type": "auto"}, 58_000)
    assert sent.tools == ["add"]


async def test_a_paused_turn_is_resent_unchanged_and_counted_once(server, make):
    use = {"type": "server_tool_use", "id": "srv_1", "name": "web_search", "input": {}}
    query = {"type": "input_json_delta", "partial_json": '{"query": "x"}'}
    found = {"type": "web_search_tool_result", "tool_use_id": "srv_1", "content": []}
    cite = {"type": "citations_delta", "citation": {"cited_text": "x"}}
    text = {"type": "text", "text": "Found."}
    server.add(stream([use, query], stop_reason="pause_turn"))
    server.add(stream([found], stop_reason="pause_turn"))
    server.add(stream([text, cite], stop_reason="end_turn"), "Ok")
    model = make(API, tools=[SEARCH])

    outcome = await ask(model)
    await ask(model, HELLO, assistant(*outcome.blocks), HELLO)

    assert (outcome.text, outcome.calls, outcome.stop) == ("Found.", [], None)
    assert (outcome.usage.input_tokens, outcome.usage.output_tokens) == (30, 15)
    whole = [{**use, "input": {"query": "x"}}, found, {**text, "citations": [{"cited_text": "x"}]}]
    assert [r.messages[1]["content"] for r in server.requests[1:]] == [whole[:1], whole[:2], whole]
    assert server.requests[0].tools == ["add", "web_search"]


@streamed_or_not
async def test_endless_pauses_end_as_truncation(server, make, stream):
    server.add(lambda _: Answer("More. ", stop="pause_turn"))
    outcome = await ask(make(API, stream=stream))
    assert (outcome.stop, outcome.text) == ("length", "More. " * (MAX_PAUSES + 1))


async def test_a_refusal_gives_the_providers_explanation(server, make):
    details = {"type": "refusal", "explanation": "Against policy."}
    server.add(
        stream([{"type": "text", "text": "Well"}], stop_reason="refusal", stop_details=details)
    )
    outcome = await ask(make(API))
    assert (outcome.text, outcome.stop) == ("Well\n\nAgainst policy.", "refusal")


async def test_a_response_that_broke_its_schema_is_discarded(server, make):
    server.add(Answer(calls=[Call("add")], stop="schema_enforcement_failed"))
    assert (await failure(make(API))).retryable


async def test_results_come_first_in_one_message_and_failures_are_marked(server, make):
    server.add("Ok")
    blocks = [call("a"), call("b"), result("b", "No", "denied"), result("a", " ")]
    await ask(make(API), HELLO, assistant(*blocks), HELLO)
    assert server.requests[0].messages[2]["content"] == [
        {"type": "tool_result", "tool_use_id": "a"},
        {"type": "tool_result", "tool_use_id": "b", "content": "No", "is_error": True},
        {"type": "text", "text": "Hello"},
    ]
