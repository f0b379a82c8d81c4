"""Every failure is one `ModelError` that says whether to try again."""

import asyncio
import socket
import time
import traceback
from email.utils import formatdate

import openai
import pytest

from perdure.models import OpenAIChatModel, TextChunk
from perdure.models.http.errors import Rejection
from tests.models import wire
from tests.models.servers import KEY, Answer, HttpError, Raw
from tests.models.support import ask, failure, request_for, streamed_or_not


async def test_the_status_decides_unless_the_server_disagrees(server, make, api):
    model = make(api)
    cases = [(status, {}, True) for status in (408, 409, 429, 500, 503, 529)]
    cases += [(status, {}, False) for status in (400, 401, 403, 404, 422)]
    cases += [(503, {"x-should-retry": "false"}, False), (400, {"x-should-retry": "true"}, True)]
    for status, headers, retryable in cases:
        server.add(HttpError(status, headers=headers))
        error = await failure(model)
        assert (error.retryable, error.retry_after, error.overflow) == (retryable, None, False)
    assert len(server.requests) == len(cases)


async def test_the_requested_delay_is_reported_and_not_slept(server, make, api):
    model = make(api)
    for headers, delay in [
        ({"retry-after-ms": "1500", "retry-after": "9"}, 1.5),
        ({"retry-after-ms": "soon", "retry-after": "3600"}, 3600),
        (
            {"retry-after": formatdate(time.time() + 9000, usegmt=True)},
            pytest.approx(9000, abs=200),
        ),
        ({"retry-after": "-1"}, 0),
        ({"retry-after": "nan"}, None),
    ]:
        server.add(HttpError(429, headers=headers))
        error = await failure(model)
        assert (error.retryable, error.retry_after) == (True, delay)


async def test_an_empty_account_is_not_retried(server, make, api):
    code = "enforced_spend_limit_reached" if api == "anthropic" else "insufficient_quota"
    server.add(HttpError(429, code=code))
    error = await failure(make(api))
    assert not error.retryable
    assert code in str(error)
    assert "Add credit" in str(error)


async def test_overflow_is_recognised(server, make, api):
    model = make(api)
    llama = {"error": {"code": 400, "message": "No room", "type": "exceed_context_size_error"}}
    for step in [
        HttpError(400, code="context_length_exceeded"),
        HttpError(400, "prompt is too long: 210000 tokens > 200000 maximum"),
        HttpError(400, body=llama),
        HttpError(413, body="<html>Too large</html>"),
    ]:
        server.add(step)
        error = await failure(model)
        assert (error.overflow, error.retryable) == (True, False)


async def test_the_message_has_cause_and_remedy_but_no_key(server, make, api):
    server.add(HttpError(401, f"Bad key {KEY} or proxy-secret-42."))
    error = await failure(make(api, "m1", extra_headers={"X-Proxy-Token": "proxy-secret-42"}))
    provider = "Anthropic" if api == "anthropic" else "OpenAI"
    assert str(error) == (
        f"{provider} model 'm1' failed: HTTP 401 (authentication_error): Bad key *** or ***. "
        f"Check the API key ({provider.upper()}_API_KEY, unless the model was given its own)."
    )
    assert KEY not in "".join(traceback.format_exception(error))


async def test_a_key_is_hidden_even_where_the_message_is_cut(server, make, api):
    server.add(HttpError(500, "x" * 585 + KEY + "y" * 5000))
    message = str(await failure(make(api)))
    assert KEY[:10] not in message
    assert len(message) < 800


async def test_a_stream_that_breaks_or_ends_early_is_retried(server, make, api):
    model = make(api)
    server.add(Answer("a b c d e f", drop_after=4), Answer("a b c d e f", end_after=6))
    dropped, short = await failure(model), await failure(model)
    assert (dropped.retryable, short.retryable) == (True, True)
    assert "connection" in str(dropped)
    assert "ended before" in str(short)


@streamed_or_not
async def test_a_response_that_makes_no_sense_is_retried(server, make, api, stream):
    model = make(api, stream=stream)
    steps = [Raw("<html>Sign in</html>", "text/html"), Raw("{oops"), Raw({}), Raw([])]
    steps += [Raw(["event: message_start\ndata: {oops\n\n"]), Raw(["event: x\ndata: [1]\n\n"])]
    steps += [Raw([{"type": "content_block_delta", "choices": [7]}]), Answer("a", drop_after=0)]
    for step in steps:
        server.add(step)
        assert (await failure(model)).retryable, step


def nested(kind, **fields):
    return {"type": "error", "error": {"type": kind, "message": "Boom", **fields}}


def failed(code):
    return {"type": "response.failed", "response": {"error": {"code": code, "message": "Boom"}}}


@pytest.mark.parametrize(
    ("api", "event", "retryable", "overflow"),
    [
        ("openai", {"error": {"message": "Boom"}}, True, False),
        ("openai", {"error": {"message": "Boom", "code": 400}}, False, False),
        ("openai", {"error": {"message": "Boom", "code": "insufficient_quota"}}, False, False),
        ("openai-responses", {"type": "error", "message": "Boom", "code": None}, True, False),
        ("openai-responses", nested("x", code="context_length_exceeded"), False, True),
        ("openai-responses", failed("server_error"), True, False),
        ("openai-responses", failed("invalid_prompt"), False, False),
        ("anthropic", nested("overloaded_error"), True, False),
        ("anthropic", nested("invalid_request_error"), False, False),
    ],
)
async def test_an_error_inside_a_200(server, make, api, event, retryable, overflow):
    server.add(Raw([event]))
    error = await failure(make(api))
    assert (error.retryable, error.overflow) == (retryable, overflow)
    assert "Boom" in str(error)


async def test_an_error_as_the_body_of_a_200(server, make, api):
    server.add(Raw({"error": {"message": "Boom", "code": 502}}))
    error = await failure(make(api, stream=False))
    assert error.retryable
    assert "HTTP 502: Boom" in str(error)


async def test_a_server_that_is_down_is_named(make, api):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        error = await failure(make(api, base_url=f"http://me:hunter2@{address}"))
    assert error.retryable
    assert address in str(error)
    assert "hunter2" not in str(error)


@streamed_or_not
async def test_a_stall_times_out_despite_pings(server, make, api, stream):
    server.add(Answer("a b", stall_after=1))
    error = await failure(make(api, timeout=0.2, stream=stream))
    assert error.retryable
    assert "timed out" in str(error)


async def test_closing_the_generator_hangs_up(server, make, api):
    server.add(Answer("a b", stall_after=1))
    model = make(api)
    chunks = model.generate(request_for(model))
    while not isinstance(await anext(chunks), TextChunk):
        pass
    await chunks.aclose()
    assert await asyncio.to_thread(server.hung_up.wait, 30)


@streamed_or_not
async def test_cancelling_hangs_up(server, make, api, stream):
    server.add(Answer("a b", stall_after=1))
    task = asyncio.create_task(ask(make(api, stream=stream)))
    await asyncio.to_thread(server.stalled.wait, 30)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert await asyncio.to_thread(server.hung_up.wait, 30)


@pytest.mark.parametrize(
    ("status", "message"),
    [
        (400, "Range of input length should be [1, 4096]"),
        (400, "This model's maximum prompt length is 131072 but the request contains 140000"),
        (400, "The number of tokens to keep is greater than the context length"),
        (400, "prompt too long; exceeded max context length by 12 tokens"),
        (400, "invalid params, context window exceeds limit"),
        (400, "input length and `max_tokens` exceed context limit: 190000 + 32000 > 200000"),
        (429, "Request too large for gpt-x on tokens per min (TPM): Limit 30000, Requested 41000"),
    ],
)
def test_overflow_in_other_words(status, message):
    direct = {"error": {"message": message}}
    routed = {"error": {"message": "Provider returned error", "metadata": {"raw": message}}}
    for body in (direct, routed):
        error = Rejection(body, status)
        assert (error.overflow, error.retryable, error.blames) == (True, False, None)
        assert message[:20] in str(error)


@pytest.mark.parametrize(
    ("status", "message", "blames"),
    [
        (400, "At least one of the image dimensions exceed max allowed size", "attachment"),
        (400, "You uploaded an unsupported image.", "attachment"),
        (400, "image URLs are not currently supported", "attachment"),
        (500, "failed to process inputs: image: unknown format", "attachment"),
        (400, "image dimensions exceed max allowed size for many-image", "attachment_volume"),
        (413, "<html>Too large</html>", "attachment_volume"),
        (400, "Invalid content type. image_url is only supported by certain models.", "images"),
        (500, "image input is not supported - hint: you may need to provide the mmproj", "images"),
        (404, "No endpoints found that support image input", "images"),
        (400, "Invalid `signature` in `thinking` block", "reasoning"),
        (404, "Item with id 'rs_1' not found. Items are not persisted.", "reasoning"),
        (400, "Invalid schema for function 'image_search': 'x' is not valid", "schema"),
        (400, "Function tools with reasoning_effort are not supported for gpt-x", "tools"),
        (400, "library/gemma:2b does not support tools", "tools"),
        (400, "Nope.", "request"),
        (403, "Your input was flagged", "text"),
        (403, "Not in your country.", "unknown"),
        (404, "The model `qwen-thinking` does not exist", None),
        (400, "Your credit balance is too low", None),
        (429, "Too many images a minute.", None),
        (500, "The image service is down. See the ErrorDocument.", "unknown"),
        (503, "The image service is down.", None),
        (400, "Images are not supported.", "images"),
        (400, "Animated GIF images are not supported.", "attachment"),
        (400, "We do not support images larger than 5 MB.", "attachment"),
        (400, "Password-protected PDFs are not supported.", "attachment"),
    ],
)
def test_what_a_refusal_blames(status, message, blames):
    error = Rejection({"error": {"message": message}}, status)
    assert error.blames == blames
    assert error.retryable == (blames in (None, "unknown") and status in (429, 500, 503))


async def test_refused_tools_and_a_retired_name_have_their_remedies(server, make):
    server.add(HttpError(400, "Function tools are not supported for m in /v1/chat/completions."))
    assert "use 'openai-responses:m'" in str(await failure(make("openai", "m")))
    for error in (HttpError(404, "model: m"), HttpError(400, "The model m has been deprecated.")):
        server.add(error)
        assert "mistyped or retired" in str(await failure(make("anthropic", "m")))


async def test_a_usage_limit_is_the_accounts_fault(server, make, api):
    server.add(HttpError(400, "You have reached your specified API usage limits. Wait until May."))
    error = await failure(make(api))
    assert (error.retryable, error.blames, error.overflow) == (False, None, False)
    assert "raise its spending limit" in str(error)


@pytest.mark.parametrize(
    ("cause", "retryable"),
    [(ConnectionError("refused"), True), (TimeoutError(), True), (KeyError("token"), False)],
)
async def test_a_token_provider_that_cannot_connect_is_tried_again(server, cause, retryable):
    async def token():
        raise RuntimeError("no token") from cause

    async with openai.AsyncOpenAI(base_url=server.base_url("openai"), api_key=token) as client:
        assert (await failure(OpenAIChatModel("fake", client=client))).retryable == retryable


def test_a_refusal_that_quotes_talk_of_money_is_not_the_accounts_fault():
    error = Rejection({"message": "Bad message: 'Transfer failed: insufficient balance'"}, 400)
    assert error.blames == "request"


async def test_done_ends_the_wait_though_the_connection_stays_open(server, make):
    def events():
        yield from (wire.chunk(content="Hal"), "data: [DONE]\n\n")
        server._released.wait(60)

    server.add(Raw(type("Endless", (list,), {"__iter__": lambda _: events()})()))
    assert "ended before" in str(await failure(make("openai", timeout=30)))


def test_a_bad_key_that_comes_as_a_400_is_not_the_requests_fault():
    error = Rejection([{"error": {"message": "API key not valid. Please pass a valid one."}}], 400)
    assert error.blames is None and "Check the API key" in error.remedy("KEY")
