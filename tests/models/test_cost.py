"""Each request costs what was billed, or shows as unpriced. The sums are worked out by hand."""

import re
from pathlib import Path

import pytest

from perdure import ConfigurationError, ModelError, Usage
from perdure.core.turns.chunks import Bill
from perdure.models import AnthropicModel, OpenAIChatModel, Prices
from perdure.models.model_strings import resolve_model
from tests.models.servers import Raw
from tests.models.support import request_for, streamed_or_not
from tests.models.wire import (
    CODE,
    FOUND,
    RAN,
    SEARCH,
    WEB,
    completion,
    message,
    response,
    said,
    text,
)

SONNET, OPUS = "claude-sonnet-4-5", "claude-opus-4-5"  # $3 and $15; $5 and $25
MINI = "gpt-4o-mini"  # $0.15, $0.075 from the cache, and $0.60
CHAT = {"prompt_tokens": 1000, "completion_tokens": 100}
TOKENS = {"input_tokens": 1000, "output_tokens": 100}


async def bill_of(model):
    chunks = [chunk async for chunk in model.generate(request_for(model))]
    return [chunk for chunk in chunks if isinstance(chunk, Bill)][-1]


async def lines(model):
    """Each charge's model, and its cost in millionths of a dollar."""
    charges = (await bill_of(model)).charges
    return [(one.model, one.cost and round(one.cost * 1e6, 3)) for one in charges]


@pytest.mark.parametrize(
    ("usage", "fields", "expected"),
    [
        ({}, {}, (MINI, 210)),
        ({}, {"model": "gpt-4o-mini-2024-07-18"}, (MINI, 210)),
        ({}, {"model": "gpt-4o"}, ("gpt-4o", 3500)),
        ({}, {"model": "unheard-of"}, ("unheard-of", None)),
        ({}, {"service_tier": "priority"}, (MINI, 350)),
        ({}, {"service_tier": "scale"}, (MINI, None)),
        ({}, {"service_tier": "on_demand"}, (MINI, 210)),
        ({"total_tokens": 2100}, {}, (MINI, 810)),
        ({"num_cached_tokens": 800}, {}, (MINI, 150)),
        (
            {"prompt_tokens_details": {"cached_tokens": 800, "cache_write_tokens": 800}},
            {},
            (MINI, 150),
        ),
        ({"prompt_tokens_details": {"cached_tokens": 5000}}, {}, (MINI, None)),
        (
            {"prompt_tokens": "1000", "prompt_tokens_details": {"cached_tokens": -1}},
            {},
            (MINI, 210),
        ),
        ({"prompt_tokens": 0, "completion_tokens": 0}, {}, (MINI, None)),
        ({"cost": 0.02}, {}, (MINI, 20_000)),
        ({"cost": 0}, {}, (MINI, 0)),
        ({"cost": -1}, {}, (MINI, 210)),
        ({"cost": {"total_cost": 0.02}}, {}, (MINI, 20_000)),
        ({"cost_in_usd_ticks": 200_000_000}, {}, (MINI, 20_000)),
        (
            {"cost": 0.001, "is_byok": True, "cost_details": {"upstream_inference_cost": 0.02}},
            {},
            (MINI, 21_000),
        ),
    ],
)
async def test_a_chat_completion(server, make, usage, fields, expected):
    server.add(completion(CHAT | usage, **fields))
    assert await lines(make("openai", MINI, prices="openai")) == [expected]


@streamed_or_not
async def test_searches_and_cache_writes_for_an_hour(server, make, stream):
    written = {
        "cache_creation_input_tokens": 1000,
        "cache_creation": {"ephemeral_1h_input_tokens": 1000},
    }
    usage = TOKENS | written | {"server_tool_use": {"web_search_requests": 2}}
    server.add(message(SEARCH, FOUND, CODE, RAN, text("Ok"), stream=stream, usage=usage))
    model = make("anthropic", SONNET, stream=stream, prices="anthropic")
    assert await lines(model) == [(SONNET, 3000 + 6000 + 1500 + 20_000), ("code_execution", None)]


@streamed_or_not
async def test_an_advisor_and_a_compaction_are_billed_beside_the_totals(server, make, stream):
    iterations = [
        {"type": "compaction", "input_tokens": 50_000, "output_tokens": 100},
        {"type": "advisor_message", "model": OPUS, **TOKENS},
        {"type": "message", **TOKENS},
    ]
    server.add(
        lambda _: message(text("Ok"), stream=stream, usage=TOKENS | {"iterations": iterations})
    )
    model = make("anthropic", SONNET, stream=stream, prices="anthropic")
    assert await lines(model) == [(SONNET, 151_500 + 4500), (OPUS, 7500)]
    assert (await bill_of(model)).input_tokens == 52_000


@pytest.mark.parametrize(("category", "cost"), [("cyber", 0), (None, 0), ("bio", 5000)])
async def test_a_model_that_declined_before_any_output(server, make, category, cost):
    switch = {"type": "fallback", "from": {"model": OPUS}, "trigger": {"category": category}}
    iterations = [
        {"type": "message", "model": OPUS, "input_tokens": 1000, "output_tokens": 0},
        {"type": "fallback_message", "model": SONNET, **TOKENS},
    ]
    usage = TOKENS | {"iterations": iterations, "server_tool_use": {"web_search_requests": 1}}
    server.add(message(switch, text("Ok"), model=SONNET, usage=usage))
    # The stream names the model that answers first, and its line keeps that place.
    expected = [(SONNET, 4500 + 10_000), (OPUS, cost)]
    assert await lines(make("anthropic", OPUS, prices="anthropic")) == expected


async def test_each_request_of_a_paused_turn_is_priced_by_its_own_size(server, make):
    usage = {"input_tokens": 150_000, "output_tokens": 0}  # past 200,000 the price would double
    server.add(message(SEARCH, stop_reason="pause_turn", usage=usage), message(FOUND, usage=usage))
    assert await lines(make("anthropic", SONNET, prices="anthropic")) == [(SONNET, 450_000)] * 2


async def test_the_tools_of_responses(server, make):
    page = WEB | {"id": "ws_2", "action": {"type": "open_page"}}
    drawn = {"type": "image_generation_call", "id": "ig_1", "result": "QUJD"}
    details = {"input_tokens_details": {"text_tokens": 0, "image_tokens": 0}}
    image_gen = {"input_tokens": 0, "output_tokens": 1000, **details}  # $40
    counted = {"image_gen": image_gen, "web_search": {"num_requests": 3}}
    server.add(response(WEB, page, drawn, said("Ok"), usage=TOKENS))
    server.add(response(WEB, drawn, said("Ok"), usage=TOKENS, tool_usage=counted))
    model = make("openai-responses", "gpt-5", prices="openai")  # $1.25 and $10
    assert await lines(model) == [("gpt-5", 2250 + 10_000), ("image_generation", None)]
    assert await lines(model) == [("gpt-5", 2250 + 30_000), ("gpt-image-1", 40_000)]


async def test_own_prices_come_first_and_a_fee_that_they_lack_is_unpriced(server, make):
    own = Prices(input=1, output=2)
    server.add(completion(CHAT | {"cost": 9}, model="local.gguf"), response(WEB, usage=TOKENS))
    assert await lines(make("openai", prices=own)) == [("fake", 1200)]
    assert await lines(make("openai-responses", prices=own)) == [
        ("fake", 1200),
        ("web_search", None),
    ]


@pytest.mark.parametrize(
    ("host", "is_priced"),
    [
        *((host, False) for host in ("127.0.0.1:8080", "localhost", "[::1]", "10.1.2.3", "ollama")),
        *(
            (host, False)
            for host in ("gpu.local", "host.docker.internal", "llm.ns.svc", "100.64.0.1")
        ),
        ("api.openai.com", True),
        ("gateway.example.com", True),
    ],
)
def test_a_private_server_gets_no_hosted_price(host, is_priced):
    model = OpenAIChatModel(MINI, base_url=f"https://{host}/v1")  # it makes no client
    assert (model.cost_of(Usage(input_tokens=1)) is not None) == is_priced


def test_an_unknown_seller_is_refused_when_a_worker_starts(server):
    with pytest.raises(ConfigurationError, match="no provider 'acme'"):
        AnthropicModel(SONNET, prices="acme").check()


@pytest.mark.parametrize(
    ("api", "answer", "context_tokens"),
    [
        ("anthropic", message(SEARCH, FOUND, usage={"input_tokens": 116_000}), 10),
        ("anthropic", message(SEARCH, FOUND, usage={"input_tokens": 116_000}, stream=False), None),
        ("anthropic", message(text("Ok"), usage=TOKENS, stream=False), 1000),
        ("openai-responses", response(WEB, usage={"input_tokens": 116_000}), None),
        ("openai-responses", response(said("Ok"), usage=TOKENS), 1000),
        (
            "openai",
            completion(CHAT | {"server_tool_use_details": {"web_search_requests": 1}}),
            None,
        ),
    ],
)
async def test_sums_are_not_taken_for_the_size_of_the_context(
    server, make, api, answer, context_tokens
):
    server.add(answer)
    model = make(api, stream=isinstance(answer.content, list))
    assert (await bill_of(model)).context_tokens == context_tokens


async def test_a_failed_response_is_billed(server, make):
    failed = {"output": [], "usage": TOKENS, "error": {"code": "server_error", "message": "No."}}
    server.add(Raw([{"type": "response.failed", "response": failed}]))
    model = make("openai-responses")
    chunks = model.generate(request_for(model))
    assert (await anext(chunks)).input_tokens == 1000
    with pytest.raises(ModelError, match="server_error"):
        await anext(chunks)


def test_every_model_in_the_docs_has_a_price(monkeypatch):
    for name in ("OPENAI_BASE_URL", "ANTHROPIC_BASE_URL"):
        monkeypatch.delenv(name, raising=False)
    root = Path(__file__).parents[2]
    pages = "".join(page.read_text() for page in [root / "README.md", *root.glob("docs/*.md")])
    names = set(re.findall(r"\b(?:claude|gemini|gpt)-[\w.-]*\w", pages))
    unpriced = [
        n for n in names if resolve_model(f"openai:{n}").cost_of(Usage(input_tokens=1)) is None
    ]
    assert names and not unpriced
