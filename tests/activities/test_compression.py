"""A context of any length and any summary leave a session able to answer."""

import json
from dataclasses import replace

import pytest

from perdure import Agent, DataBlock, Middleware, ReplyFailed, tool
from perdure.testing import ScriptedModel
from tests.models import wire
from tests.models.servers import APIS, Answer, Call, FakeProvider, HttpError
from tests.support.common import both_executions, events_of, recorder

every_api = pytest.mark.parametrize("api", APIS)


def helper(model, **options):
    return Agent("helper", model=model, retry_delay=0.01, **options)


async def ask(client, world, text="Hi"):
    """The answer, and how many compressions it took."""
    reply = await client.start("helper", text, session=world.session)
    compressions = [e for e in await events_of(reply) if e.type == "CONTEXT_COMPRESSED"]
    return (await reply.result()).text, len(compressions)


class Window:
    """A server's script: a model that holds so many tokens, and counts them in its own way."""

    def __init__(self, tokens, wording="prompt is too long", bytes_per_token=4, summary="Gist."):
        self.tokens, self.wording, self.bytes_per_token = tokens, wording, bytes_per_token
        self.summary, self.refusals = summary, 0

    def __call__(self, request):
        size = int(len(json.dumps(request.messages)) / self.bytes_per_token)
        if size > self.tokens:
            self.refusals += 1
            return HttpError(400, self.wording)
        return self.summary if "summary" in request.tools else Answer("Ok", usage=(size, 1))


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        (Answer("They want order 42."), "They want order 42."),
        (Answer("<think>Hm.</think>Order 42."), "Order 42."),
        (Answer('```json\n{"task_overview": "Order 42"}\n```'), "Task: Order 42\nState: \n"),
        (Answer(calls=[Call("summary", {"next_steps": ["Pay"]})]), "Next steps: ['Pay']"),
        (Answer(calls=[Call("summary", {"gist": "Order 42"})]), "gist: Order 42"),
        (Answer(calls=[Call("summary", '{"task_overview": "Order 4')], stop="length"), "4 [TRUNC"),
        (Answer("word " * 5000), "TRUNCATED"),
        (Answer(""), "could not be summarised"),
        (Answer("I will not.", stop="refusal"), "could not be summarised"),
    ],
)
async def test_a_summary_is_used_as_far_as_it_goes(world, answer, expected):
    with FakeProvider(Window(10**6, summary=answer)) as server:
        async with world.serve(helper(server.model("openai", context_size=2000))) as client:
            answers = [await ask(client, world, t) for t in ("old " * 1000, "new " * 700, "Hi")]
            summary = (await client.context(world.session)).summary
    assert answers == [("Ok", 0), ("Ok", 1), ("Ok", 0)]
    assert expected in summary
    assert "Hm." not in summary


@both_executions
@pytest.mark.parametrize("status", [503, 401])
async def test_the_fallback_summarises_while_the_primary_is_down(world, execution, status):
    with FakeProvider("One", lambda _: HttpError(status)) as primary, FakeProvider() as backup:
        backup.add(Window(10**6))
        agent = helper(
            primary.model("openai", context_size=2000),
            fallback_model=backup.model("anthropic"),
            max_retries=1,
            execution=execution,
        )
        async with world.serve(agent) as client:
            await ask(client, world, "old " * 1000)
            assert await ask(client, world, "new " * 700) == ("Ok", 1)
    assert len(primary.requests) == (3 if status == 503 else 2)
    assert backup.requests[-1].texts()[0].startswith("Gist.")


@pytest.mark.parametrize("wording", ["gemma does not support tools", "Nein."])
async def test_a_model_that_takes_no_tools_is_asked_for_its_summary_in_prose(world, wording):
    def serve(request):
        return HttpError(400, wording) if request.tools else "Ok"

    with FakeProvider(serve) as server:
        async with world.serve(helper(server.model("openai", context_size=2000))) as client:
            await ask(client, world, "old " * 1000)
            assert await ask(client, world, "new " * 700) == ("Ok", 1)
            before = len(server.requests)
            assert await ask(client, world) == ("Ok", 0)
    assert len(server.requests) == before + 1


@every_api
@pytest.mark.parametrize(
    ("wording", "most_refusals"), [("Range of input length should be [1, 4096]", 2), ("Nein.", 4)]
)
async def test_a_window_smaller_than_context_size_is_learned(world, api, wording, most_refusals):
    window = Window(4096, wording)
    with FakeProvider(window) as server:
        async with world.serve(helper(server.model(api))) as client:
            for n in range(20):
                assert (await ask(client, world, question := f"q{n:<3}" * 800))[0] == "Ok"
                assert question in server.requests[-1].texts()
    assert 0 < window.refusals <= most_refusals


async def test_a_result_many_times_the_window_is_summarised_with_its_task(world):
    window = Window(2000)
    dump = tool(lambda: "row " * 20_000, name="dump", read_only=True)
    with FakeProvider(Answer(calls=[Call("dump")]), window) as server:
        async with world.serve(helper(server.model("openai"), tools=[dump])) as client:
            assert await ask(client, world, "Count the rows.") == ("Ok", 1)
    summarised, answered = (request.texts()[0] for request in server.requests[-2:])
    assert all(part in summarised for part in ("Count the rows.", "dump: success", "row row"))
    assert all(part in answered for part in ("Gist.", "could not be summarised", "offload-"))


async def test_a_summary_from_a_larger_model_is_shortened_for_a_smaller_one(world):
    large, small = Window(10**6, summary="fact " * 4000), Window(1000)
    with FakeProvider(large) as first, FakeProvider(small) as second:
        async with world.serve(helper(first.model("openai", context_size=20_000))) as client:
            assert await ask(client, world, "old " * 17_000) == ("Ok", 1)
        async with world.serve(helper(second.model("openai", "small"))) as client:
            assert await ask(client, world) == ("Ok", 1)


@every_api
async def test_reported_tokens_correct_the_estimate(world, api):
    window = Window(10_000, bytes_per_token=1.7)
    with FakeProvider(window) as server:
        async with world.serve(helper(server.model(api, context_size=10_000))) as client:
            answers = [await ask(client, world, "1,2,3,4," * 250) for _ in range(16)]
    assert window.refusals == 0
    assert sum(compressions for _, compressions in answers) == 2


async def test_a_long_pdf_counts_as_what_the_provider_reported(world):
    pdf = DataBlock.from_bytes(b"%PDF-1.7", "application/pdf")
    with FakeProvider(Answer("Read.", usage=(110_000, 1)), Window(10**6)) as server:
        async with world.serve(helper(server.model("anthropic"))) as client:
            answers = [await ask(client, world, text) for text in ([pdf], "Hi", "Hi")]
    assert [compressions for _, compressions in answers] == [0, 1, 0]
    assert pdf.source.data not in json.dumps(server.requests[-1].body)


async def test_a_warm_worker_counts_with_the_tokens_of_the_agent_that_replies(world):
    class Dense(ScriptedModel):
        def count_tokens(self, text):
            return len(text)

    first = Agent("first", model=ScriptedModel("One"))
    async with world.serve(first, helper(Dense(lambda _: "Two", context_size=2000))) as client:
        await (await client.start(first, "old " * 500, session=world.session)).result()
        assert await ask(client, world) == ("Two", 1)


async def test_a_summary_that_only_ever_gets_a_500_is_asked_for_in_prose(world):
    with FakeProvider(lambda r: HttpError(500) if "summary" in r.tools else "Ok") as server:
        model = server.model("openai", context_size=2000)
        async with world.serve(helper(model, tools=[recorder()], max_retries=1)) as client:
            await ask(client, world, "old " * 1000)
            with pytest.raises(ReplyFailed, match="500"):
                await ask(client, world, "new " * 700)
            assert await ask(client, world) == ("Ok", 1)


async def test_a_fallback_that_is_down_keeps_a_compression_off_for_one_reply_only(world):
    with FakeProvider(Window(1500, "Nein.")) as primary, FakeProvider() as backup:
        backup.add(lambda _: HttpError(401))
        agent = helper(primary.model("openai"), fallback_model=backup.model("openai", "other"))
        async with world.serve(agent) as client:
            await ask(client, world, "old " * 1000)
            with pytest.raises(ReplyFailed, match="401"):
                await ask(client, world, "new " * 700)
            assert await ask(client, world) == ("Ok", 1)


async def test_a_pdf_that_is_too_long_is_noted_and_teaches_no_limit(world):
    pdf = DataBlock.from_bytes(b"%PDF-1.7", "application/pdf")
    too_long = HttpError(400, "prompt is too long: 250000 tokens > 200000")
    with FakeProvider(lambda r: too_long if "JVBER" in json.dumps(r.body) else "Ok") as server:
        async with world.serve(helper(server.model("anthropic"))) as client:
            answers = [await ask(client, world, t) for t in (["Total?", pdf], *["more " * 999] * 3)]
    assert answers == [("Ok", 0)] * 4
    assert server.requests[1].texts()[0] == "Total?"


async def test_the_limit_of_a_model_that_middleware_chose_is_not_the_primarys(world):
    class Routing(Middleware):
        def on_model_call(self, ctx, request, next):
            return next(replace(request, model=small) if request.turn < 2 else request)

    with FakeProvider(Window(1500)) as first, FakeProvider(Window(10**6)) as second:
        small = first.model("openai", "small")
        async with world.serve(helper(second.model("openai"), middleware=[Routing()])) as client:
            answers = [await ask(client, world, "word " * 800) for _ in range(5)]
    assert [compressions for _, compressions in answers] == [0, 1, 0, 0, 0]


async def test_results_are_shortened_before_the_task_is_dropped(world):
    window, calls = Window(4000), [Call("dump", {"n": n}) for n in range(3)]

    @tool(read_only=True)
    def dump(n: int):
        return f"log{n} " * 4000

    with FakeProvider(Answer(calls=calls), window) as server:
        async with world.serve(helper(server.model(context_size=4000), tools=[dump])) as client:
            assert await ask(client, world, "Mend TICKET-77") == ("Ok", 1)
    summarised = server.requests[-2]
    assert (window.refusals, summarised.texts()[0]) == (1, "Mend TICKET-77")
    assert [text[:4] for text in summarised.results.values()] == ["log0", "log1", "log2"]


@pytest.mark.parametrize("stream", [True, False])
async def test_the_sum_over_a_providers_searches_brings_no_compression(world, stream):
    usage = {"input_tokens": 116_000, "output_tokens": 5}
    searched = wire.message(wire.SEARCH, wire.FOUND, wire.text("Sun."), usage=usage, stream=stream)
    with FakeProvider(searched, "Ok") as server:
        async with world.serve(helper(server.model("anthropic", stream=stream))) as client:
            assert [await ask(client, world) for _ in range(2)] == [("Sun.", 0), ("Ok", 0)]
