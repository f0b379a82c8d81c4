"""Limits that hold across workers."""

import asyncio
import time
from contextlib import AsyncExitStack

import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st
from sqlalchemy import update

from perdure import ConfigurationError, RateLimit, tool
from perdure.core.records.rate_limits import Request, share_of
from perdure.store.schema import permits
from perdure.testing import ScriptedModel, call
from tests.support.common import agent, both_stores, results_of, until


class Gauge:
    """Calls stay inside until `most` of them have been there at once."""

    def __init__(self, most):
        self.most, self.inside, self.peak, self.calls = most, 0, 0, 0
        self._has_filled = asyncio.Event()

    async def enter(self):
        self.inside, self.calls = self.inside + 1, self.calls + 1
        self.peak = max(self.peak, self.inside)
        if self.inside >= self.most:
            self._has_filled.set()
        await self._has_filled.wait()
        await asyncio.sleep(0.1)
        self.inside -= 1
        return "done"


@both_stores
async def test_three_workers_fill_a_limit_and_never_pass_it(world):
    gauge = Gauge(3)
    async with AsyncExitStack() as stack:
        clients = []
        for _ in range(3):  # each has a limit of its own making, as another process would
            model = ScriptedModel(lambda _: gauge.enter(), rate_limit=RateLimit(concurrent=3))
            clients.append(await stack.enter_async_context(world.serve(agent(model=model))))
        replies = await asyncio.gather(*(one.start("helper", "go") for one in clients * 6))
        assert {(await reply.result()).text for reply in replies} == {"done"}
    assert (gauge.peak, gauge.calls) == (3, 18)


async def test_tools_that_share_a_limit_wait_without_using_their_timeouts(world):
    gauge, limit = Gauge(1), RateLimit(concurrent=1)

    async def work():
        return await gauge.enter()

    tools = [tool(name=name, read_only=True, timeout=2, rate_limit=limit)(work) for name in "ab"]
    async with world.serve(agent([call("a"), call("b")] * 13, "ok", tools=tools)) as client:
        reply = await client.start("helper", "go")
        await reply.result()
        assert {one.output for one in (await results_of(client, reply.session)).values()} == {
            "done"
        }
    assert (gauge.peak, gauge.calls) == (1, 26)


@both_stores
async def test_per_minute_holds_until_the_minute_is_over_and_a_waiter_can_be_stopped(world):
    model = ScriptedModel("hi", rate_limit=RateLimit(per_minute=2))
    async with world.serve(agent(model=model, max_retries=0)) as client:
        for _ in range(2):
            await (await client.start("helper", "go")).result()
        stopped, patient = [await client.start("helper", "go") for _ in range(2)]
        await asyncio.sleep(1.2)
        await stopped.interrupt()
        assert (await stopped.result()).finished_reason == "interrupted"
        assert len(model.requests) == 2
        a_minute_on = update(permits).values(counts_until=permits.c.counts_until - 60)
        await client._store.write(lambda tx: tx.execute(a_minute_on).rowcount)
        assert (await patient.result()).text == "hi" and len(model.requests) == 3


async def test_a_tool_that_waits_for_its_limit_has_not_begun(world):
    began, may_end = [], asyncio.Event()

    @tool(permission="allow", rate_limit=RateLimit(concurrent=1))
    async def pay():
        began.append(1)
        await may_end.wait()

    async with world.serve(agent(call("pay"), "ok", tools=[pay])) as client:
        first = await client.start("helper", "go")
        await until(lambda: began)
        second = await client.start("helper", "go")
        await until(lambda: client.calls(second.session))
        await second.interrupt()
        assert "before it ran" in (await results_of(client, second.session))["call_1"].output
        may_end.set()
        await first.result()
        await (await client.start("helper", "go")).result()
    assert len(began) == 2


@seed(16)
@settings(max_examples=200, deadline=None, database=None)
@given(st.lists(st.tuples(st.integers(0, 5), st.integers(1, 9)), min_size=1), st.integers(-3, 30))
def test_shares_fill_the_room_and_the_longest_wait_goes_first(waiting, room):
    asks = [Request(since, str(n), wanted) for n, (since, wanted) in enumerate(waiting)]
    shares = {one: share_of(one, set(asks) - {one}, room) for one in asks}
    assert sum(shares.values()) == min(max(room, 0), sum(one.wanted for one in asks))
    assert room <= 0 or shares[min(asks)] > 0


@pytest.mark.parametrize(
    "given", [{}, {"concurrent": 0}, {"per_minute": 1.5}, {"concurrent": True}]
)
def test_bad_limits_are_refused(given):
    with pytest.raises(ConfigurationError, match="RateLimit"):
        RateLimit(**given)


def test_a_number_is_not_a_limit():
    with pytest.raises(ConfigurationError, match="Give a RateLimit"):
        tool(rate_limit=5, name="f")(lambda: None)


async def test_calls_that_wait_leave_room_for_other_work(world):
    limited = agent(model=ScriptedModel("ok", rate_limit=RateLimit(per_minute=1)), max_retries=0)
    async with world.serve(limited, agent("hi", name="chat"), max_concurrent=4) as client:
        batch = await client.batch("helper", list("abcdefgh"))
        await until(lambda: batch.items(status="completed"))
        assert (await (await client.start("chat", "hello")).result()).text == "hi"
        progress = await batch.progress()
        assert (progress.completed, progress.failed) == (1, 0)
        await batch.cancel()


async def test_a_tool_that_outlives_its_timeout_keeps_its_permit(world):
    marks = []

    @tool(read_only=True, timeout=0.1, rate_limit=RateLimit(concurrent=1))
    def slow():
        marks.append("in")
        time.sleep(0 if "out" in marks else 2)
        marks.append("out")

    async with world.serve(agent([call("slow")] * 2, "done", tools=[slow])) as client:
        await (await client.start("helper", "go")).result()
    assert marks[:3] == ["in", "out", "in"]
