"""`deps` are entered before a call's claim, and left before its result is stored."""

import asyncio
import sqlite3
import threading
from contextlib import asynccontextmanager, closing, contextmanager

import pytest

from perdure import Limits, ToolContext, tool
from perdure.testing import call
from tests.support.common import agent, both_stores, first, results_of, until


async def run(world, *tools, limits=None, **options):
    helper = agent(
        [call(one.name) for one in tools], "Done.", tools=tools, mode="bypass", **options
    )
    async with world.serve(helper, limits=limits) as client:
        await (await client.start("helper", "go", session=world.session, owner="al")).result()
        return [*(await results_of(client, world.session)).values()], await client.calls(
            world.session
        )


@tool
def whose(ctx: "ToolContext[OnlyForTypeCheckers]") -> str:  # noqa: F821
    return ctx.deps


async def async_value(ctx):
    return ctx.owner


async def async_generator(ctx):
    yield ctx.owner


def generator(ctx):
    yield ctx.owner


async def async_function_giving_a_manager(ctx):
    return contextmanager(generator)(ctx)


@pytest.mark.parametrize(
    "deps",
    [
        lambda ctx: ctx.owner,
        async_value,
        async_generator,
        generator,
        asynccontextmanager(async_generator),
        contextmanager(generator),
        async_function_giving_a_manager,
    ],
)
async def test_every_form(world, deps):
    [result], _ = await run(world, whose, deps=deps)
    assert (result.state, result.text) == ("success", "al")
    assert whose.input_schema["properties"] == {}


@both_stores
async def test_a_transaction_commits_or_rolls_back_with_its_tool_on_its_own_thread(world, tmp_path):
    def database(ctx):
        with closing(sqlite3.connect(tmp_path / "shop.db")) as db, db:
            db.execute("CREATE TABLE IF NOT EXISTS paid (what)")
            yield db

    @tool
    def good(ctx: ToolContext[sqlite3.Connection]):
        ctx.deps.execute("INSERT INTO paid VALUES ('good')")
        yield "paid"

    @tool
    def bad(ctx: ToolContext[sqlite3.Connection] | None):
        ctx.deps.execute("INSERT INTO paid VALUES ('bad')")
        raise ValueError("declined")

    results, _ = await run(world, good, bad, deps=database)

    assert [result.text for result in results] == ["paid", "ValueError: declined"]
    with closing(sqlite3.connect(tmp_path / "shop.db")) as db:
        assert db.execute("SELECT * FROM paid").fetchall() == [("good",)]


async def hangs(ctx):
    await asyncio.Event().wait()


@pytest.mark.parametrize(
    ("deps", "cause"),
    [(lambda ctx: 1 / 0, "raised ZeroDivisionError"), (hangs, "setup_seconds=1")],
)
async def test_a_failure_to_enter_is_never_an_unknown_outcome(world, deps, cause):
    pay = tool(lambda: pytest.fail("it ran"), name="pay", on_unknown="ask")
    limits = Limits(setup_seconds=1 if deps is hangs else 60)

    [result], [audit] = await run(world, pay, deps=deps, limits=limits)

    assert result.text.startswith("pay did not run.") and cause in result.text
    assert (result.state, audit.outcome_unknown) == ("error", False)


async def test_a_sync_manager_that_enters_too_late_is_still_left(world):
    may_enter, left = threading.Event(), threading.Event()

    def slow(ctx):
        may_enter.wait(60)
        try:
            yield
        finally:
            left.set()

    [result], _ = await run(world, whose, deps=slow, limits=Limits(setup_seconds=1))
    may_enter.set()

    assert "setup_seconds=1" in result.text
    await until(left.is_set)


async def test_a_failure_to_leave_is_told_beside_the_output(world):
    async def fails_to_commit(ctx):
        yield "paid"
        raise OSError("no commit")

    [result], _ = await run(world, whose, deps=fails_to_commit)

    assert result.state == "error"
    assert result.text.startswith("paid\n") and "OSError: no commit" in result.text


async def test_each_retry_has_deps_of_its_own(world):
    numbers = iter(range(9))

    @tool(idempotent=True, retries=1)
    async def flaky(ctx: ToolContext[int]):
        return 1 // ctx.deps

    [result], _ = await run(world, flaky, deps=lambda ctx: next(numbers))
    assert result.text == "1"


async def test_they_are_not_held_while_a_call_waits_and_are_left_on_an_interrupt(world):
    seen = []

    async def deps(ctx):
        seen.append("entered")
        try:
            yield
        except BaseException as error:
            seen.append(type(error))
            raise

    @tool
    async def slow():
        yield "begun"
        await asyncio.Event().wait()

    async with world.serve(agent(call("slow"), tools=[slow], deps=deps)) as client:
        reply = await client.start("helper", "go")
        await reply.wait()
        assert seen == []
        await reply.confirm("call_1")
        await first(reply, "TOOL_RESULT_TEXT_DELTA")
        await reply.interrupt()
        await until(lambda: len(seen) == 2)

    assert seen == ["entered", asyncio.CancelledError]
