"""`doctor --models`, against loopback providers."""

import threading
from pathlib import Path

import pytest

from perdure import Agent
from perdure.cli.commands import doctor_models
from perdure.testing import ScriptedModel
from tests.models.servers import APIS, KEY, Answer, Call, FakeProvider, HttpError

CALLS = Answer(calls=[Call("echo", {"word": "hello"})])
APP = """
from perdure import Agent

def team():
    helper = Agent("helper", model="anthropic:small", fallback_model="openai-responses:large")
    tools = [helper.as_tool()]
    return Agent("lead", model="openai-responses:large", fallback_model="openai:old", tools=tools)

lead = team()
"""
each_api = pytest.mark.parametrize("api", APIS)


async def check(*models):
    agents = [Agent(f"agent{number}", model=model) for number, model in enumerate(models)]
    return await doctor_models.call_models(doctor_models.distinct_models(agents))


@pytest.fixture
def doctor(perdure):
    Path("team.py").write_text(APP)

    async def doctor(server, *options, code=0):
        # With no server running and no store, the other checks give only notes.
        env = server.env | {"TEMPORAL_ADDRESS": None}
        return await perdure("doctor", "team.py", *options, env=env, code=code)

    return doctor


async def test_each_distinct_model_is_called_once_and_all_at_once(doctor):
    together = threading.Barrier(3, timeout=60)

    def answer(request):
        together.wait()
        return CALLS

    with FakeProvider(answer) as server:
        report = (await doctor(server, "--models", "--json")).json

    assert sorted((r.api, r.body["model"], r.tools) for r in server.requests) == [
        ("anthropic", "small", ["echo"]),
        ("openai", "old", ["echo"]),
        ("openai-responses", "large", ["echo"]),
    ]
    assert report["ok"]
    assert [c["detail"] for c in report["checks"] if c["check"] == "model"] == [
        "openai-responses:large (lead, fallback of helper) answered, and called a tool",
        "openai:old (fallback of lead) answered, and called a tool",
        "anthropic:small (helper) answered, and called a tool",
    ]


async def test_one_problem_fails_the_check_and_shows_no_key(doctor):
    def answer(request):
        return HttpError(401, f"Incorrect API key: {KEY}") if request.api == "openai" else CALLS

    with FakeProvider(answer) as server:
        ended = await doctor(server, "--models", code=1)
    [problem] = [line for line in ended.out.splitlines() if line.startswith("problem")]
    assert "openai:old" in problem and "OPENAI_API_KEY" in problem
    assert ended.out.count("called a tool") == 2 and KEY not in ended.out + ended.err


async def test_plain_doctor_calls_no_model(doctor):
    with FakeProvider() as server:
        assert "no request was sent" in (await doctor(server)).out
    assert not server.requests


async def test_models_needs_an_app(perdure):
    assert "needs an APP" in (await perdure("doctor", "--models", code=2)).err


@each_api
@pytest.mark.parametrize(
    ("error", "remedy"),
    [
        (HttpError(404, "The model `fake` does not exist", "model_not_found"), "name"),
        (HttpError(401, "Incorrect API key provided"), "_API_KEY"),
        (HttpError(400, "fake does not support tools"), "a model that can call tools"),
        (HttpError(503, "Overloaded"), "try again later"),
    ],
)
async def test_a_refusal_is_reported_with_its_remedy(api, error, remedy):
    with FakeProvider(error) as server:
        [finding] = await check(server.model(api))
    assert finding.status == "problem" and len(server.requests) == 1
    assert remedy in finding.detail.partition(error.message)[2]


async def test_tools_refused_on_chat_completions_point_to_responses():
    refusal = "Function tools are not supported for fake in /v1/chat/completions."
    with FakeProvider(HttpError(400, refusal)) as server:
        [finding] = await check(server.model("openai"))
    assert finding.status == "problem" and "openai-responses:" in finding.detail


@each_api
async def test_a_retired_model(api):
    retired = HttpError(404, "The model `fake` has been deprecated", "model_not_found")
    with FakeProvider(retired) as server:
        [finding] = await check(server.model(api))
    assert finding.status == "problem" and "retired" in finding.detail


@each_api
async def test_an_unreachable_server(api):
    with FakeProvider() as server:
        model = server.model(api)
    [finding] = await check(model)
    assert finding.status == "problem" and "Check the base URL" in finding.detail


@each_api
async def test_a_missing_key(api):
    [finding] = await check(f"{api}:fake")
    assert finding.status == "problem" and "_API_KEY is not set" in finding.detail


@each_api
async def test_an_answer_that_never_ends_is_given_up(api, monkeypatch):
    monkeypatch.setattr(doctor_models, "CALL_SECONDS", 0.5)
    with FakeProvider(Answer("One two", stall_after=1)) as server:
        [finding] = await check(server.model(api))
    assert finding.status == "problem" and "within 0.5 s" in finding.detail


async def test_models_of_one_name_on_two_servers_are_both_called():
    with FakeProvider(CALLS) as one, FakeProvider("Hello.") as two:
        shared = one.model()
        called, ignored = await check(shared, shared, two.model())
    assert (called.status, ignored.status) == ("ok", "note")
    assert "did not call the tool" in ignored.detail


async def test_a_model_of_the_apps_own_may_raise_anything():
    class Broken(ScriptedModel):
        def generate(self, request):
            raise KeyError("region")

    [finding] = await check(Broken("Hello."))
    assert finding.status == "problem" and "KeyError: 'region'" in finding.detail
