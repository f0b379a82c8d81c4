"""Chat Completions, as compatible servers speak it."""

import re

import pytest

from tests.models import wire
from tests.models.servers import HttpError, Raw
from tests.models.support import HELLO, ask, assistant, call, failure, result


def stream(*deltas, reason="stop"):
    choices = [*({"delta": delta} for delta in deltas), {"delta": {}, "finish_reason": reason}]
    return Raw([{"choices": [choice]} for choice in choices])


def piece(name=None, arguments=None, **fields):
    return {"tool_calls": [{**fields, "function": {"name": name, "arguments": arguments}}]}


ONE, TWO = ("add", '{"a":1}'), ("add", '{"a":2}')
HEAD, TAIL = '{"a"', ":1}"
CALL_STREAMS = {
    "no index": ([piece(*ONE, id="x"), piece(*TWO, id="y")], [ONE, TWO]),
    "always index 0": ([piece(*ONE, id="x", index=0), piece(*TWO, id="y", index=0)], [ONE, TWO]),
    "index 0 and no ids": ([piece(*ONE, index=0), piece(*TWO, index=0)], [ONE, TWO]),
    "empty id and name": ([piece("add", HEAD, id="x", index=0), piece("", TAIL, id="")], [ONE]),
    "repeated id and name": ([piece("add", a, id="x", index=0) for a in (HEAD, TAIL, "")], [ONE]),
    "late name": ([piece("", HEAD, id="x", index=0), piece("add", TAIL, index=0)], [ONE]),
    "no name": ([piece("", "{}", id="x", index=0)], [("", "{}")]),
    "object arguments": ([piece("add", {"a": 1}, id="x")], [("add", '{"a": 1}')]),
    "interleaved": (
        [
            piece("add", HEAD, id="x", index=0),
            piece(*TWO, id="y", index=1),
            piece("", TAIL, index=0),
        ],
        [ONE, TWO],
    ),
}


@pytest.mark.parametrize("habit", CALL_STREAMS)
async def test_call_deltas_are_sorted_into_calls(server, make, habit):
    deltas, expected = CALL_STREAMS[habit]
    server.add(stream(*deltas))
    outcome = await ask(make())
    assert [(call.name, call.input) for call in outcome.calls] == expected
    assert (outcome.calls[0].id == "x") == (habit != "index 0 and no ids")
    assert outcome.stop is None


@pytest.mark.parametrize("field", ["reasoning", "reasoning_content"])
async def test_private_fields_go_back_to_their_own_family_of_models(server, make, field):
    signed = {"google": {"thought_signature": "abc"}}
    deltas = [{field: "Let me "}, {field: "see."}, piece("add", "", id="x", extra_content=signed)]
    server.add(stream(*deltas), "Ok", "Ok")
    history = HELLO, assistant(*(await ask(make(name="gemini-pro"))).answered)
    await ask(make(name="gemini-flash"), *history)
    await ask(make(name="gpt-x"), *history)

    own, other = (request.messages[2] for request in server.requests[1:])
    plain = {"id": "x", "type": "function", "function": {"name": "add", "arguments": "{}"}}
    assert other == {"role": "assistant", "content": None, "tool_calls": [plain]}
    assert own == {
        **other,
        field: "Let me see.",
        "tool_calls": [{**plain, "extra_content": signed}],
    }


async def test_mistral_gets_ids_of_nine_alphanumerics(server, make):
    server.add("Ok")
    blocks = [call("call_1"), call("Abc123xyz"), result("call_1"), result("Abc123xyz")]
    await ask(make(name="devstral-small"), HELLO, assistant(*blocks))
    mapped, kept = server.requests[0].results
    assert re.fullmatch("[A-Za-z0-9]{9}", mapped)
    assert kept == "Abc123xyz"


async def test_content_may_come_as_typed_parts(server, make):
    thought = {"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]}
    server.add(stream({"content": [thought, {"type": "text", "text": "Yes."}]}))
    outcome = await ask(make())
    assert (outcome.thinking, outcome.text) == ("Hm.", "Yes.")


async def test_a_finish_reason_can_report_a_failure(server, make):
    server.add(stream({"content": "Half"}, reason="error"))
    assert (await failure(make())).retryable


async def test_a_finished_answer_survives_a_broken_tail(server, make):
    server.add(Raw([*stream({"content": "All"}).content, "data: {oops\n\n"]))
    assert (await ask(make())).text == "All"


@pytest.mark.parametrize(
    "reason", ["MALFORMED_FUNCTION_CALL", "function_call_filter: MALFORMED_FUNCTION_CALL"]
)
async def test_a_malformed_call_is_retried(server, make, reason):
    server.add(stream(reason=reason))
    assert (await failure(make())).retryable


@pytest.mark.parametrize(
    ("reason", "stop"),
    [("MAX_TOKENS", "length"), ("content_filter: OTHER", "refusal"), ("SAFETY", "refusal")],
)
async def test_a_finish_reason_in_another_providers_words(server, make, reason, stop):
    server.add(stream({"content": "Half"}, reason=reason))
    assert (await ask(make())).stop == stop


async def test_gemini_is_told_that_another_models_call_has_no_signature(server, make):
    server.add("Ok")
    await ask(make(name="gemini-3-pro"), HELLO, assistant(call(), result()))
    [sent] = server.requests[0].messages[2]["tool_calls"]
    signature = sent["extra_content"]["google"]["thought_signature"]
    assert signature == "skip_thought_signature_validator"


async def test_reasoning_details_go_back_whole(server, make):
    text, sealed = {"type": "reasoning.text", "index": 0}, {"type": "reasoning.encrypted"}
    deltas = [
        {"reasoning": "Let ", "reasoning_details": [text | {"text": "Let ", "signature": ""}]},
        {"reasoning": "me.", "reasoning_details": [text | {"text": "me."}]},
        {"reasoning_details": [text | {"signature": "s"}, sealed | {"data": "a"}]},
        piece(*ONE, id="x") | {"reasoning_details": [sealed | {"data": "b"}]},
    ]
    server.add(stream(*deltas), "Ok")
    outcome = await ask(make())
    await ask(make(), HELLO, assistant(*outcome.answered))
    assert outcome.thinking == "Let me."
    assert server.requests[1].messages[2]["reasoning_details"] == [
        text | {"text": "Let me.", "signature": "s"},
        sealed | {"data": "a"},
        sealed | {"data": "b"},
    ]


USAGE = {"choices": [], "usage": {"prompt_tokens": 9, "completion_tokens": 4}}
DONE = "data: [DONE]\n\n"


@pytest.mark.parametrize(("limit", "stop"), [(None, None), (4, "length")])
async def test_usage_and_done_end_a_stream_that_has_no_finish_reason(server, make, limit, stop):
    server.add(Raw([wire.chunk(content="Whole."), USAGE, DONE]))
    outcome = await ask(make("openai", max_tokens=limit))
    assert (outcome.text, outcome.stop) == ("Whole.", stop)


@pytest.mark.parametrize(
    "ending",
    [[DONE], [USAGE], [USAGE | wire.chunk(content="f"), DONE], [USAGE, wire.chunk(), DONE]],
)
async def test_any_less_is_a_stream_that_was_cut_short(server, make, ending):
    server.add(Raw([wire.chunk(content="Hal"), *ending]))
    assert (await failure(make("openai"))).retryable


@pytest.mark.parametrize("also", [{}, {"reasoning": "Hm."}])
async def test_thinking_in_the_details_is_shown_once(server, make, also):
    details = [{"type": "reasoning.text", "text": "Hm.", "index": 0}]
    server.add(Raw([wire.chunk(reasoning_details=details, **also)] * 2 + [wire.chunk("stop")]))
    assert (await ask(make("openai"))).thinking == "Hm.Hm."


async def test_an_error_that_repeats_the_output_limit_is_none(server, make):
    error = USAGE | {"error": {"code": 400, "message": "Token limit reached"}}
    server.add(Raw([wire.chunk("length", content="Hal"), error, DONE]))
    outcome = await ask(make("openai"))
    assert (outcome.stop, outcome.usage.output_tokens) == ("length", 4)


@pytest.mark.parametrize("is_in_stream", [False, True])
async def test_a_call_that_the_server_found_invalid_is_asked_for_again(server, make, is_in_stream):
    body = {
        "error": {"type": "invalid_request_error", "code": "tool_use_failed", "message": "tools"}
    }
    server.add(Raw([body]) if is_in_stream else HttpError(400, body=body))
    error = await failure(make("openai"))
    assert (error.retryable, error.blames) == (True, None)
