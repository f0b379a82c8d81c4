"""Cost is what was spent."""

import asyncio
from datetime import UTC, datetime, timedelta

import pytest

from perdure import Agent, ConfigurationError, InputRefused, Middleware, ModelError, Usage
from perdure.core.turns.chunks import Bill, Charge
from perdure.models import Prices
from perdure.store.documents import EventBatch, ModelSpend
from perdure.store.replies import turns
from perdure.testing import ScriptedModel, call
from tests.models.servers import Answer, Call, FakeProvider
from tests.support.common import agent, both_stores, first, recorder, until

# A dollar for each input token, and ten for each output token.
PRICES = Prices(input=1e6, output=1e7)


def spent(rows, *fields):
    return [tuple(getattr(row, field) for field in fields) for row in rows]


def test_own_prices():
    usage = Usage(input_tokens=100, output_tokens=10, cached_tokens=50, cache_write_tokens=20)
    assert PRICES.cost_of(usage) == 200
    assert Prices(input=1e6, output=0, cache_read=1e5, cache_write=2e6).cost_of(usage) == 75
    with pytest.raises(ConfigurationError, match="output is -1"):
        Prices(input=1, output=-1)


async def test_cached_tokens_and_a_compression_are_counted_at_the_published_prices(world):
    summary = Answer(calls=[Call("summary", {"task_overview": "x"})], usage=(2000, 100))
    with FakeProvider(summary, Answer("Hi.", usage=(1000, 100, 500, 100))) as server:
        model = server.model(
            "anthropic", "claude-sonnet-4-5", context_size=1000, prices="anthropic"
        )
        async with world.serve(Agent("helper", model=model)) as client:
            await (reply := await client.start("helper", "word " * 700)).result()
            [row], [info] = await client.usage(by="model"), await client.replies(reply.session)
            end = await first(reply, "MODEL_CALL_END")

    turn = (400 * 3 + 500 * 0.3 + 100 * 3.75 + 100 * 15) / 1e6
    assert (row.model, row.calls, row.input_tokens, row.cached_tokens) == (model.name, 2, 3000, 500)
    assert row.cost == info.cost == pytest.approx(turn + (2000 * 3 + 100 * 15) / 1e6)
    assert end.cost == pytest.approx(turn)


@both_stores
async def test_each_call_counts_once_under_the_model_that_ran(world):
    reports = [Usage(input_tokens=3), "Hal", Usage(input_tokens=3, output_tokens=1)]
    broken = ScriptedModel([*reports, ModelError("reset", retryable=True)], name="a", prices=PRICES)
    fallback = ScriptedModel(["Paid.", Usage(input_tokens=5)], name="b", prices=PRICES)
    clerk = agent(name="clerk", model=broken, fallback_model=fallback, max_retries=1)
    script = [call("clerk", task="Pay."), Usage(input_tokens=7)], ["Done.", Usage(input_tokens=9)]
    routed = ScriptedModel(*script, name="c")

    class Route(Middleware):
        def on_model_call(self, ctx, request, next):
            return next(type(request)(**vars(request) | {"model": routed}))

    async with world.serve(agent(tools=[clerk.as_tool()], middleware=[Route()])) as client:
        await (await client.start("helper", "go", owner="al")).result()

        rows = await client.usage(by=["agent", "model"], owner="al")
        assert spent(rows, "agent", "model", "calls", "input_tokens", "cost") == [
            ("clerk", "a", 2, 6, 26),
            ("clerk", "b", 1, 5, 5),
            ("helper", "c", 2, 16, None),
        ]
        assert spent(await client.usage(), "calls", "cost", "unpriced_tokens") == [(5, 31, 16)]


async def test_what_was_reported_counts_though_the_run_is_terminated(world):
    class Stalls(ScriptedModel):
        async def generate(self, request):
            yield Usage(input_tokens=4)
            await asyncio.Event().wait()

    async with world.serve(agent(model=Stalls(prices=PRICES))) as client:
        reply = await client.start("helper", "go")
        await until(client.usage)
        await client.temporal.get_workflow_handle(reply.session).terminate()
        await reply.result()
        assert spent(await client.usage(), "calls", "cost") == [(1, 4)]


@both_stores
async def test_groups_and_filters_outlive_a_fork_a_rewind_and_a_deletion(world):
    model = ScriptedModel(["Hi.", Usage(input_tokens=1)], prices=PRICES)
    async with world.serve(agent(model=model)) as client:
        for owner, tenant in [("al", "a%"), ("al", "A%"), ("bo", "a%"), (None, None)]:
            labels = tenant and {"tenant": tenant, "of": owner}
            await (reply := await client.start("helper", "hi", owner=owner, labels=labels)).result()
            await client.fork(reply.session)
            await client.rewind(reply.session, before=reply.id)
            await client.delete(reply.session)

        by_tenant = await client.usage(by="labels.tenant")
        assert [(row.labels["tenant"], row.cost) for row in by_tenant] == [
            ("A%", 1),
            ("a%", 2),
            (None, 1),
        ]
        by_owner = await client.usage(by="owner", labels={"tenant": "a%"})
        assert spent(by_owner, "owner", "calls") == [("al", 1), ("bo", 1)]
        now = datetime.now(UTC)
        days = await client.usage(by="day", since=timedelta(hours=1), until=now)
        assert sum(row.calls for row in days) == 4
        assert {row.day for row in days} <= {str((now - timedelta(hours=h)).date()) for h in (0, 1)}
        assert await client.usage(since=now) == await client.usage(until=timedelta(hours=1)) == []
        with pytest.raises(InputRefused, match=r"by has 'tenant'.*labels\.NAME"):
            await client.usage(by="tenant")


async def test_an_attempt_whose_turn_another_has_stored_is_still_counted(world):
    async with world.serve(agent(call("pay"), tools=[recorder()])) as client:
        await (reply := await client.start("helper", "go")).wait()
        about = {"owner": None, "labels": {}, "agent": "helper", "model": "late"}
        spend = ModelSpend(id="1", reply_id=reply.id, at=0, cost=2, **about)
        batch = EventBatch(reply.id, "turn:0", "token", 0, [], [spend])
        turn = turns.FinishedTurn(blocks=[], calls=[], usage=Usage(), answered=True)
        for _ in range(2):
            await client._store.write(turns.commit, batch, 0, turn)
        assert spent(await client.usage(), "calls", "cost") == [(2, 2)]


@both_stores
async def test_every_sum_counts_what_has_no_price_even_if_it_has_no_tokens(world):
    priced = Charge(model="m", usage=Usage(input_tokens=1), cost=2)
    bills = {"priced": [priced], "searches": [priced, Charge(model="web_search")]}

    def answer(request):
        charges = bills.get(request.messages[0].text)
        return ["Done.", Bill.of(charges, None)] if charges else "Done."

    async with world.serve(agent(answer)) as client:
        batch = await client.batch("helper", ["priced", "searches", "reports nothing"])
        await batch.wait()
        items = await batch.items()
        replies = [(await client.replies(item.session))[0] for item in items]
        for each in (items, replies):
            assert spent(each, "cost", "unpriced_calls") == [(2, 0), (2, 1), (None, 1)]
        totals = [await batch.progress(), *await client.usage()]
        assert spent(totals, "cost", "unpriced_calls") == [(4, 2), (4, 2)]
