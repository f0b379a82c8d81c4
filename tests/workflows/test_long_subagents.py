"""Parents that continue as new while their sub-agents run."""

import asyncio
from contextlib import asynccontextmanager
from functools import partial
from types import SimpleNamespace

import pytest
from temporalio.client import WorkflowExecutionStatus

from perdure import tool
from perdure.testing import call
from perdure.workflows import loop
from tests.support.common import agent, both_executions, parked_status, recorder, reset, until
from tests.workflows.test_subagents import boss_of


@pytest.fixture(autouse=True)
def short_runs(monkeypatch):
    monkeypatch.setattr(loop, "_STEPS_PER_SECOND_OF_TIMEOUT", 2)


async def started_event(client, session):
    event = await anext(client.temporal.get_workflow_handle(session).fetch_history_events())
    return event.workflow_execution_started_event_attributes


async def sessions_below(client, session):
    return list(dict.fromkeys(c.reply_id for c in await client.calls(session)))[1:]


async def approve(client, reply, count):
    """Go by the workflow's own status, which a lost report would leave wrong for good."""
    answered = set()

    async def next_to_answer():
        pending = (await parked_status(client, reply.session))["pending"]
        return next((c["id"] for c in pending if c["id"] not in answered), None)

    for _ in range(count):
        answered.add(id := await until(next_to_answer))
        await reply.confirm(id)


@both_executions
async def test_a_roots_history_does_not_grow_with_its_sub_agents_approvals(world, execution):
    pay = recorder()
    clerk = agent(*[call("pay")] * 4, "Paid.", name="clerk", tools=[pay], execution=execution)
    middle = boss_of(clerk, name="middle", execution=execution)
    boss = boss_of(middle, [call("middle", task="Pay.")] * 2, "Done.", execution=execution)
    async with world.serve(boss) as client:
        reply = await client.start("boss", "go", session=world.session)
        await approve(client, reply, 7)
        history = await client.temporal.get_workflow_handle(world.session).fetch_history()
        await reply.confirm((await reply.wait()).pending[0].id)
        result, calls = await reply.result(), await client.calls(world.session)

    assert len(history.events) < 120
    assert (result.text, len(pay.runs), len(clerk.model.requests)) == ("Done.", 8, 10)
    assert {c.result for c in calls} == {"success"}


@asynccontextmanager
async def digging(world):
    """A grandchild's tool runs, and both its ancestors have continued as new since it began."""
    release, stopped = asyncio.Event(), asyncio.Event()

    @tool(permission="allow", concurrency_safe=True)
    async def dig():
        try:
            await release.wait()
        finally:
            stopped.set()

    calls = [call("dig"), *[call("pay")] * 8]
    clerk = agent(calls, "Dug.", name="clerk", tools=[dig, recorder(concurrency_safe=True)])
    async with world.serve(boss_of(boss_of(clerk, name="middle"))) as client:
        reply = await client.start("boss", "go", session=world.session)
        await until(lambda: client.pending(world.session))
        middle, clerk = await sessions_below(client, world.session)

        async def have_heard_of(number):
            runs = map(client.temporal.get_workflow_handle, (middle, world.session))
            return all([len((await run.query("status"))["pending"]) == number for run in runs])

        # Answers that came together would be reported together, and so fill no history.
        for left in range(8, 0, -1):
            await until(partial(have_heard_of, left))
            await reply.confirm((await client.pending(world.session))[0].id)
        await until(partial(have_heard_of, 0))

        async def have_continued():
            events = [await started_event(client, id) for id in (world.session, middle)]
            return all(event.continued_execution_run_id for event in events)

        await until(have_continued)
        assert not stopped.is_set()
        ids = {"root": world.session, "middle": middle, "clerk": clerk}
        runs = {name: client.temporal.get_workflow_handle(id) for name, id in ids.items()}
        yield SimpleNamespace(
            client=client, reply=reply, runs=runs, release=release, stopped=stopped
        )

        async def all_have_closed():
            query = f"TaskQueue = '{world.queue}' AND ExecutionStatus = 'Running'"
            return (await client.temporal.count_workflows(query)).count == 0

        await until(all_have_closed)


@pytest.mark.parametrize("how", ["interrupt", "cancel", "terminate"])
async def test_stopping_the_root_still_reaches_a_running_descendant(world, how):
    async with digging(world) as tree:
        await getattr(tree.reply if how == "interrupt" else tree.runs["root"], how)()
        await tree.stopped.wait()
        assert (await tree.reply.result()).finished_reason == "interrupted"


@pytest.mark.parametrize(("who", "how"), [("clerk", "cancel"), ("middle", "terminate")])
async def test_stopping_an_adopted_sub_agent_reaches_its_parent_and_its_tool(world, who, how):
    async with digging(world) as tree:
        await getattr(tree.runs[who], how)()
        await tree.stopped.wait()
        assert f"{who} ended as interrupted" in (await tree.reply.result()).text


async def test_an_adopted_sub_agents_answer_outlives_a_reset(world):
    async with digging(world) as tree:

        async def can_be_reset():
            return len((await tree.runs["root"].fetch_history()).events) > 8

        await until(can_be_reset)
        await reset(tree.client, world.session, 0, reapply=False)
        tree.release.set()
        assert (await tree.reply.result()).text == "Dug."
        await tree.runs["clerk"].result()
        assert (await tree.runs["clerk"].describe()).status == WorkflowExecutionStatus.COMPLETED
