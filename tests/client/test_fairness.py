"""Owners take turns, in Temporal's queues and in Perdure's own."""

import asyncio
from collections import Counter

import pytest
from temporalio import activity
from temporalio.worker import ActivityInboundInterceptor, Interceptor

from perdure import Middleware, Worker
from perdure.contracts.public import Start
from perdure.plumbing.fair_semaphore import FairSemaphore
from perdure.store.workers.attempts import StepId
from perdure.temporal.api import fairness_key
from perdure.temporal.pacing import AT_ONCE
from perdure.testing import call
from tests.support.common import agent, both_executions, recorder, until

START = Start(agent="helper")


async def test_keys_take_turns_and_a_cancelled_waiter_costs_no_place():
    places, served = FairSemaphore(1), []

    async def use(name):
        async with places.place(name[0]):
            served.append(name)
            await asyncio.sleep(0)
            await asyncio.sleep(0)

    async with places.place("a"):
        tasks = {
            name: asyncio.create_task(use(name))
            for name in ["a1", "a2", "a3", "a4", "b1", "b2", "c1"]
        }
        await asyncio.sleep(0)
        tasks["a2"].cancel()
    tasks["a1"].cancel()  # just as it is given the place
    await asyncio.wait(tasks.values())

    assert served == ["b1", "c1", "a3", "b2", "a4"]
    assert not places.locked()


async def test_a_start_does_not_wait_behind_another_owners_burst(world, monkeypatch):
    sent, may_go = [], asyncio.Event()
    async with world.connect() as client:
        service = client.temporal.workflow_service
        start_run = service.start_workflow_execution

        async def held(request, **options):
            sent.append(request.priority.fairness_key)
            await may_go.wait()
            return await start_run(request, **options)

        monkeypatch.setattr(service, "start_workflow_execution", held)
        starts = asyncio.gather(
            *(
                client._api.start(
                    f"{world.session}-{n}", START, world.queue, local=False, owner=one
                )
                for n, one in enumerate(["large"] * 2 * AT_ONCE + ["small"])
            )
        )
        await until(lambda: len(sent) == AT_ONCE)
        may_go.set()
        await starts
    assert sent.index("small") == AT_ONCE + 1


@both_executions
async def test_a_step_does_not_wait_behind_another_owners_backlog(world, execution):
    served, may_go = [], asyncio.Event()

    class Noting(Middleware):
        async def on_system_prompt(self, ctx, prompt):
            served.append(ctx.owner)
            await may_go.wait()
            return prompt

    async def is_waiting(reply):
        if execution == "local":
            return StepId(reply.id, "turn:0") in worker._plugin._runtime.steps._running
        run = await client.temporal.get_workflow_handle(reply.session).describe()
        return bool(run.raw_description.pending_activities)

    helper = agent("Hi.", middleware=[Noting()], execution=execution)
    async with world.connect() as client, Worker(client, [helper], max_concurrent=1) as worker:
        replies = []
        for owner in ["large"] * 8 + ["small"]:
            replies.append(await client.start("helper", "hi", owner=owner))
            await until(lambda: is_waiting(replies[-1]))
        may_go.set()
        for reply in replies:
            await reply.result()
    assert served.index("small") < 6, "in order of arrival it would be last"


@pytest.mark.parametrize("is_plain", [False, True], ids=["client", "plain JSON"])
async def test_all_of_a_sessions_work_has_its_owners_key(world, monkeypatch, is_plain):
    monkeypatch.setattr("perdure.workflows.loop._STEPS_PER_SECOND_OF_TIMEOUT", 0.4)
    runs, owner = set(), "é" * 40  # too long to be a key as it is

    class Noting(Interceptor):
        def intercept_activity(self, next):
            class Inbound(ActivityInboundInterceptor):
                async def execute_activity(self, input):
                    if not (info := activity.info()).is_local:
                        runs.add((info.workflow_id, info.workflow_run_id))
                    return await super().execute_activity(input)

            return Inbound(next)

    child = agent("Found.", name="child")
    turns = (call("child", task="Look."), call("pay"), "Done.", "Done again.")
    helper = agent(*turns, tools=[child.as_tool(permission="allow"), recorder()])
    async with world.serve(helper, interceptors=[Noting()]) as client:
        if is_plain:
            start = {"agent": "helper", "input": "go", "owner": owner}
            await client.temporal.start_workflow(
                "Reply", start, id=world.session, task_queue=world.queue
            )
        else:
            await client.start("helper", "go", session=world.session, owner=owner)
        [asking] = await until(lambda: client.pending(world.session))
        first = await client.reply(world.session)
        queued = await client.start("helper", "again", session=world.session, on_busy="queue")
        await first.confirm(asking.id)
        assert (await queued.result()).text == "Done again."
        keys = {key for run in runs for key in await keys_of_activities(client, *run)}

    workflows = Counter(workflow for workflow, _ in runs)
    assert workflows.pop(world.session) > 2, "two replies, of which one continues as new"
    assert len(workflows) == 1, "the sub-agent"
    assert keys == {fairness_key(owner)}


async def keys_of_activities(client, workflow_id, run_id):
    """Temporal gives an activity that has no key of its own that of its run."""
    history = await client.temporal.get_workflow_handle(workflow_id, run_id=run_id).fetch_history()
    inherited = history.events[0].workflow_execution_started_event_attributes.priority.fairness_key
    return [
        event.activity_task_scheduled_event_attributes.priority.fairness_key or inherited
        for event in history.events
        if event.HasField("activity_task_scheduled_event_attributes")
    ]
