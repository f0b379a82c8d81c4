"""Naming, configuring and connecting a model."""

import asyncio
import subprocess
import sys

import anthropic
import openai
import pytest

from perdure.core.errors import ConfigurationError
from perdure.models import AnthropicModel, OpenAIChatModel, OpenAIResponsesModel
from perdure.models.model_strings import resolve_model
from perdure.models.prices import Tariff
from tests.models.servers import KEY, MODELS, HttpError
from tests.models.support import ask, failure


def test_making_a_model_needs_no_sdk_and_no_key():
    code = (
        "import sys; from perdure.models.model_strings import resolve_model\n"
        "[resolve_model(p + ':m') for p in ('openai', 'openai-responses', 'anthropic')]\n"
        "assert not {'openai', 'anthropic'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True, env={})


async def test_a_string_names_a_model_that_follows_the_environment(server, api):
    server.add("Hi")
    model = resolve_model(f"{api}:llama3:8b")
    model.check()
    await ask(model)
    await model.aclose()
    assert (server.requests[0].api, server.requests[0].body["model"]) == (api, "llama3:8b")
    assert resolve_model(model) is model


@pytest.mark.parametrize(
    ("text", "hint"),
    [
        ("antropic:claude-x", "Did you mean 'anthropic:claude-x'?"),
        ("openai_responses:m:1", "Did you mean 'openai-responses:m:1'?"),
        ("OpenAI/gpt-x", "Did you mean 'openai:gpt-x'?"),
        ("openai:", "Did you mean 'openai:NAME'?"),
        ("claude-x", "Did you mean 'anthropic:claude-x'?"),
        ("zzz:m", "or a Model object."),
        (None, "or a Model object."),
    ],
)
def test_a_mistyped_string_gets_the_forms_and_a_hint(text, hint):
    with pytest.raises(ConfigurationError) as caught:
        resolve_model(text)
    assert "'openai:NAME', 'openai-responses:NAME', 'anthropic:NAME'" in str(caught.value)
    assert str(caught.value).endswith(hint)


async def test_a_missing_key_is_named(server, api, monkeypatch):
    variable = "ANTHROPIC_API_KEY" if api == "anthropic" else "OPENAI_API_KEY"
    monkeypatch.setenv(variable, "")
    for other in ("AUTH_TOKEN", "PROFILE", "FEDERATION_RULE_ID"):
        monkeypatch.delenv(f"ANTHROPIC_{other}", raising=False)
    model = resolve_model(f"{api}:m")
    with pytest.raises(ConfigurationError, match=f"{variable} is not set.*any value"):
        model.check()
    error = await failure(model)
    assert variable in str(error)
    assert not error.retryable


async def test_anthropic_takes_a_token_instead_of_a_key(server, make, monkeypatch):
    monkeypatch.delenv("ANTHROPIC_API_KEY")
    monkeypatch.setenv("ANTHROPIC_AUTH_TOKEN", "a-bearer-token")
    server.add("Hi")
    await ask(make("anthropic", api_key=None))
    assert server.requests[0].headers["authorization"] == "Bearer a-bearer-token"
    assert server.requests[0].headers["anthropic-version"] == "2026-10-21"


def test_check_finds_a_bad_address_or_key(server, api):
    with pytest.raises(ConfigurationError, match="must begin with http"):
        server.model(api, base_url=server.url.removeprefix("http://")).check()
    with pytest.raises(ConfigurationError, match="header cannot carry"):
        server.model(api, api_key="sk-one\ntwo").check()


@pytest.mark.parametrize(
    ("model", "parameters", "message"),
    [
        (AnthropicModel, {"temperature": 0}, "temperature=.*extra_body"),
        (OpenAIChatModel, {"max_retries": 3}, "Give it to the agent"),
        (OpenAIChatModel, {"response_format": int}, "response_format=.*JSON"),
        (OpenAIChatModel, {"timeout": "5"}, "number of seconds"),
        (OpenAIChatModel, {"extra_body": [1]}, "must be a dictionary"),
        (OpenAIChatModel, {"context_size": 0}, "positive integer"),
        (OpenAIResponsesModel, {"previous_response_id": "r"}, "session holds"),
    ],
)
def test_a_parameter_that_cannot_work_is_refused_at_once(model, parameters, message):
    with pytest.raises(ConfigurationError, match=message):
        model("m", **parameters)


async def test_parameters_reach_the_provider(server, make, api):
    server.add("Hi")
    extras = {"extra_headers": {"X-A": "1"}, "extra_query": {"b": "2"}, "extra_body": {"c": 3}}
    await ask(make(api, max_tokens=9, parallel_tool_calls=False, timeout=30, **extras), tools=[])
    sent = server.requests[0]
    assert (sent.body["max_tokens"], sent.body["c"], sent.headers["x-a"]) == (9, 3, "1")
    assert sent.path.endswith("?b=2")
    assert sent.headers["content-type"] == "application/json"
    assert KEY in sent.headers.get("x-api-key", sent.headers.get("authorization"))
    assert not {"timeout", *extras} & sent.body.keys()


async def test_a_parameter_that_the_provider_rejects_is_pointed_out(server, make, api):
    server.add(HttpError(400, "Unknown parameter: 'sead'."))
    error = await failure(make(api, sead=1, user="me"))
    assert f"Change or remove sead= where {MODELS[api].__name__}('fake') is made." in str(error)


@pytest.mark.parametrize(
    ("api", "named", "required", "none"),
    [
        ("openai", {"type": "function", "function": {"name": "add"}}, "required", "none"),
        ("openai-responses", {"type": "function", "name": "add"}, "required", "none"),
        ("anthropic", {"type": "tool", "name": "add"}, {"type": "any"}, {"type": "none"}),
    ],
)
async def test_tool_choice(server, make, api, named, required, none):
    server.add(lambda _: "Ok")
    model = make(api)
    for choice in ("add", "required", "none", "auto"):
        await ask(model, tool_choice=choice)
    assert [r.body.get("tool_choice") for r in server.requests] == [named, required, none, None]
    assert "tool_choice is 'sub'" in str(await failure(model, tool_choice="sub"))


async def test_a_model_that_cannot_be_forced_is_asked_instead(server, make, api):
    server.add(HttpError(400, "tool_choice is not supported by this model"), "Ok", "Ok")
    model = make(api)
    await ask(model, tool_choice="add", is_summary=True)
    await ask(model, tool_choice="none")
    assert ["tool_choice" in r.body for r in server.requests] == [True, False, True]


def cache_field(api):
    return "cache_control" if api == "anthropic" else "prompt_cache_key"


async def test_caching_is_on_unless_turned_off(server, make, api):
    server.add(lambda _: "Ok")
    field = cache_field(api)
    await ask(make(api), cache_key="session-1")
    await ask(make(api, **{field: None}), cache_key="session-1" * 20)
    on, off = server.requests
    assert on.body[field] == ({"type": "ephemeral"} if api == "anthropic" else "session-1")
    assert field not in off.body


async def test_a_server_that_rejects_the_cache_field_is_not_sent_it_again(server, make, api):
    field = cache_field(api)
    detail = {"detail": [{"type": "extra_forbidden", "loc": ["body", field]}]}
    server.add(lambda r: HttpError(422, body=detail) if field in r.body else "Ok")
    model = make(api)
    assert [(await ask(model, cache_key="s" * 99)).text for _ in range(2)] == ["Ok", "Ok"]
    assert [field in r.body for r in server.requests] == [True, False, False]


async def test_a_field_that_was_blamed_wrongly_is_sent_again(server, make, api):
    field = cache_field(api)
    server.add(HttpError(400, f"Bad request: {field}=..."), HttpError(400), "Ok")
    model = make(api)
    await failure(model, cache_key="s")
    await ask(model, cache_key="s")
    assert [field in r.body for r in server.requests] == [True, False, True]


def test_connections_are_kept_and_the_model_outlives_its_loop(server, api):
    server.add(lambda _: "Ok")
    model = server.model(api)

    async def twice(*, close):
        await ask(model)
        await ask(model)
        if close:
            await model.aclose()

    for close in (True, False, True):
        asyncio.run(twice(close=close))
    ports = [request.connection for request in server.requests]
    assert ports[::2] == ports[1::2]
    assert len(set(ports)) == 3


async def test_a_given_client_does_not_retry_and_is_left_open(server, api):
    sdk = anthropic if api == "anthropic" else openai
    server.add(HttpError(503, "Down: a-clients-own-key"), "Ok")
    async with sdk.AsyncClient(
        base_url=server.base_url(api), api_key="a-clients-own-key"
    ) as client:
        model = MODELS[api]("m", client=client)
        assert "Down: ***" in str(await failure(model))
        await model.aclose()
        assert (await ask(model)).text == "Ok"
        assert (client.is_closed(), client.max_retries) == (False, 2)


async def test_an_azure_client_routes_and_authenticates(server):
    token = "eyJhbGciOiJub25lIn0.eyJzdWIiOiJtZSJ9.c2ln"
    server.add("Ok", HttpError(401, f"Expired: {token}"))
    async with openai.AsyncAzureOpenAI(
        base_url=f"{server.url}/openai",
        api_version="v9",
        azure_ad_token_provider=lambda: token,
    ) as client:
        model = OpenAIChatModel("mine", client=client)
        await ask(model)
        assert "Expired: ***" in str(await failure(model))
    assert server.requests[0].path == "/openai/deployments/mine/chat/completions?api-version=v9"
    assert server.requests[0].headers["authorization"] == f"Bearer {token}"


async def test_bedrock_and_vertex_clients_route_and_authenticate(server):
    server.add("Ok", "Ok")
    bedrock = anthropic.AsyncAnthropicBedrock(base_url=server.url, aws_region="r", api_key=KEY)
    vertex = anthropic.AsyncAnthropicVertex(
        base_url=server.url, region="r", project_id="p", access_token=KEY
    )
    async with bedrock, vertex:
        assert (await ask(AnthropicModel("m", client=bedrock, stream=False))).text == "Ok"
        assert (await ask(AnthropicModel("m", client=vertex))).text == "Ok"
    assert [request.path for request in server.requests] == [
        "/model/m/invoke",
        "/projects/p/locations/r/publishers/anthropic/models/m:streamRawPredict",
    ]
    assert {request.headers["authorization"] for request in server.requests} == {f"Bearer {KEY}"}


def test_the_wrong_kind_of_client_is_refused(server):
    with pytest.raises(ConfigurationError, match=r"openai\.AsyncOpenAI, but was given OpenAI"):
        OpenAIChatModel("m", client=openai.OpenAI())
    with pytest.raises(ConfigurationError, match=r"AsyncAnthropic, but was given AsyncOpenAI"):
        AnthropicModel("m", client=openai.AsyncOpenAI())
    with pytest.raises(ConfigurationError, match="Set them on the client"):
        OpenAIChatModel("m", client=openai.AsyncOpenAI(), api_key="k")


@pytest.mark.parametrize(
    ("name", "options", "size"),
    [
        ("gpt-4", {}, 8192),
        ("gpt-4", {"context_size": 200_000}, 200_000),
        ("gpt-4.1", {}, 128_000),  # its own window is larger
        ("unheard-of", {}, 128_000),
        ("llama3.1-8b", {}, 128_000),
    ],
)
def test_the_default_context_size_is_lowered_to_a_known_window(name, options, size):
    assert OpenAIChatModel(name, **options).context_size == size


def test_a_window_depends_on_who_serves_the_model():
    assert Tariff("llama3.1-8b", "https://api.cerebras.ai/v1").window() == 32_768
