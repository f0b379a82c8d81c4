"""Agents as tools."""

import asyncio

import pytest

from perdure import InputRefused, Limits, ModelError, PermissionRule, Usage, tool
from perdure.core.turns.chunks import StopChunk
from perdure.testing import call
from tests.support.common import (
    agent,
    both_executions,
    both_stores,
    events_of,
    first,
    parked_status,
    recorder,
    results_of,
    status_of,
    until,
)
from tests.support.gate import Gate

TEN = Usage(input_tokens=7, output_tokens=3)


def report(request):
    return [request.messages[-1].content[-1].text, TEN]


def boss_of(sub, *turns, name="boss", **options):
    turns = turns or ([call(sub.name, task="Do it."), TEN], report)
    return agent(*turns, name=name, tools=[sub.as_tool(concurrency_safe=True)], **options)


async def children_of(reply):
    return [e.value["session"] for e in await events_of(reply) if e.type == "CUSTOM"]


@both_stores
@both_executions
async def test_a_grandchilds_request_is_answered_on_the_root(world, execution):
    pay = recorder()
    clerk = agent([call("pay", x="1"), TEN], report, name="clerk", tools=[pay], execution=execution)
    boss = boss_of(boss_of(clerk, name="middle"), execution=execution)
    async with world.serve(boss) as client:
        reply = await client.start("boss", "Secret.", session=world.session, metadata={"a": 1})
        [asking] = (await first(reply, "REQUIRE_USER_CONFIRM")).tool_calls
        status = await reply.wait()
        assert (status, [c.id for c in status.pending]) == ("parked", [asking.id])
        assert [c["id"] for c in (await status_of(client, world.session))["pending"]] == [asking.id]
        await reply.confirm(asking.id)
        result = await reply.result()

        [middle] = await children_of(reply)
        followed = await client.reply(middle)
        assert (await followed.result()).usage.total_tokens == 40
        assert len(await children_of(followed)) == 1
        assert [info.id for info in await client.sessions()] == [world.session]

    assert (result.text, result.usage.total_tokens, pay.runs) == ("did 1", 60, ["1"])
    assert [message.text for message in clerk.model.requests[0].messages] == ["Do it."]


async def test_the_root_parks_only_when_every_descendant_waits(world):
    release = asyncio.Event()

    async def turn(request):
        if request.messages[0].text == "slow":
            await release.wait()
        return call("outside")

    clerk = agent(turn, report, name="clerk", tools=[recorder("outside", external=True)])
    boss = boss_of(clerk, [call("clerk", task="quick"), call("clerk", task="slow")], "Done.")
    async with world.serve(boss) as client:
        reply = await client.start("boss", "go", session=world.session)

        async def one_waits():
            status = await status_of(client, world.session)
            return status["pending"] and status

        assert ((await until(one_waits))["status"], await reply.status()) == ("running", "running")
        release.set()
        ids = [c["id"] for c in (await parked_status(client, world.session))["pending"]]
        handle = client.temporal.get_workflow_handle(world.session)
        await handle.signal("external_result", [{"call_id": id, "output": id} for id in ids])
        await reply.result()

        assert len({*ids, "call_1", "call_2"}) == 4
        assert {r.text for r in (await results_of(client, world.session)).values()} == set(ids)


@pytest.mark.parametrize("how", ["interrupt", "terminate"])
async def test_stopping_the_root_reaches_a_running_descendant(world, how):
    entered, stopped = asyncio.Event(), asyncio.Event()

    @tool(permission="allow")
    async def dig():
        entered.set()
        try:
            await asyncio.Event().wait()
        finally:
            stopped.set()

    boss = boss_of(boss_of(agent(call("dig"), name="clerk", tools=[dig]), name="middle"))
    async with world.serve(boss) as client:
        reply = await client.start("boss", "go", session=world.session)
        await entered.wait()
        handle = client.temporal.get_workflow_handle(world.session)
        await (reply.interrupt() if how == "interrupt" else handle.terminate())
        await stopped.wait()

        assert (await reply.result()).finished_reason == "interrupted"
        assert [c.result for c in await client.calls(world.session)] == ["interrupted"] * 3


DENY, ALLOW = (PermissionRule(tool_name="pay", behavior=behavior) for behavior in ("deny", "allow"))


@pytest.mark.parametrize(
    ("parent", "child", "state"),
    [
        ({}, {"mode": "bypass"}, "asking"),
        ({"mode": "bypass"}, {}, "asking"),
        ({"mode": "explore"}, {"mode": "bypass", "rules": [ALLOW]}, "denied"),
        ({"mode": "dont_ask"}, {}, "denied"),
        ({"mode": "bypass", "rules": [DENY]}, {"mode": "bypass", "rules": [ALLOW]}, "denied"),
        ({}, {"rules": [ALLOW]}, "success"),
    ],
)
async def test_a_child_has_no_more_permission_than_its_ancestors(world, parent, child, state):
    clerk = agent(call("pay"), "Done.", name="clerk", tools=[pay := recorder()], **child)
    boss = boss_of(boss_of(clerk, name="middle", mode="bypass"), **parent)
    async with world.serve(boss) as client:
        await (await client.start("boss", "go", session=world.session)).wait()
        [call_of_pay] = [c for c in await client.calls(world.session) if c.name == "pay"]

    assert (call_of_pay.result or call_of_pay.state) == state
    assert len(pay.runs) == (state == "success")


@pytest.mark.parametrize(
    ("turn", "limits", "why"),
    [
        (ModelError("no credit"), None, "no credit"),
        (call("nothing"), None, "exceed_max_iters"),
        ("unused", Limits(subagent_depth=1), "subagent_depth=1"),
    ],
)
async def test_a_child_that_cannot_answer_is_an_error_for_its_parent(world, turn, limits, why):
    boss = boss_of(boss_of(agent(turn, name="clerk", max_iters=1), name="middle"))
    async with world.serve(boss, limits=limits) as client:
        result = await (await client.start("boss", "go", session=world.session)).result()
    assert (result.finished_reason, why in result.text) == ("completed", True)


@pytest.mark.parametrize("limit", [50_000, 100])
async def test_a_child_that_stops_short_hands_over_its_last_text(world, limit):
    finding = "The leak is in the pump. " * 500
    turns = (["Looking.", call("look")], [finding, call("look")], call("look"))
    clerk = agent(*turns, name="clerk", tools=[recorder("look", read_only=True)], max_iters=3)
    async with world.serve(boss_of(clerk, tool_result_limit=limit)) as client:
        await (await client.start("boss", "go", session=world.session)).result()
        [result] = (await results_of(client, world.session)).values()

    assert result.state == "error"
    assert result.text.startswith("clerk ended as exceed_max_iters")
    assert "The leak" in result.text and "Looking." not in result.text
    assert (finding if limit > 100 else "TRUNCATED") in result.text


@pytest.mark.parametrize(
    ("turn", "start", "reason"),
    [
        (["The total is $1", StopChunk("length")], "The total is $1\n", "length"),
        (["No.", StopChunk("refusal")], "No.\n", "refusal"),
        ("", "[clerk", "empty"),
    ],
)
async def test_a_childs_answer_that_is_not_whole_says_so(world, turn, start, reason):
    async with world.serve(boss_of(agent(lambda request: turn, name="clerk"))) as client:
        await (await client.start("boss", "go", session=world.session)).result()
        [result] = (await results_of(client, world.session)).values()

    assert result.state == "success"
    assert result.text.startswith(start) and f"stop_reason: {reason}" in result.text


async def test_a_terminated_child_is_an_error_and_cannot_be_answered_directly(world):
    async with world.serve(boss_of(agent(call("pay"), name="clerk", tools=[recorder()]))) as client:
        reply = await client.start("boss", "go", session=world.session)
        [asking] = (await reply.wait()).pending
        child = await client.reply((await first(reply, "CUSTOM")).value["session"])
        with pytest.raises(InputRefused, match=world.session):
            await child.confirm(asking.id)
        with pytest.raises(InputRefused, match=world.session):
            await client.start("clerk", "psst", session=child.session, on_busy="steer")
        await client.temporal.get_workflow_handle(child.session).terminate()

        assert "clerk ended as interrupted" in (await reply.result()).text
        assert await client.pending() == []


async def test_a_budget_counts_the_sub_agents_and_leaves_a_valid_transcript(world):
    look = recorder("look", read_only=True)
    clerk = agent(lambda request: [call("look"), TEN], name="clerk", tools=[look])
    async with world.serve(boss_of(clerk, token_budget=35)) as client:
        result = await (await client.start("boss", "go", session=world.session)).result()
        assert all(c.result for c in await client.calls(world.session))
        following = await (await client.start("boss", "more", session=world.session)).result()

    assert (result.finished_reason, result.usage.total_tokens) == ("exceed_token_budget", 40)
    assert (len(look.runs), following.finished_reason) == (3, "completed")


async def test_a_childs_call_can_be_answered_before_its_activity_has_returned(world):
    gate = Gate(lambda result: result.get("state") == "asking")
    clerk = agent(call("pay"), report, name="clerk", tools=[pay := recorder()])
    async with world.serve(boss_of(clerk), interceptors=[gate]) as client:
        reply = await client.start("boss", "go", session=world.session)
        await reply.confirm((await first(reply, "REQUIRE_USER_CONFIRM")).tool_calls[0].id)
        child = client.temporal.get_workflow_handle((await first(reply, "CUSTOM")).value["session"])

        async def child_has_been_told():
            return "perdure.refresh" in str((await child.fetch_history()).events)

        await until(child_has_been_told)
        gate.release.set()
        assert ((await reply.result()).finished_reason, len(pay.runs)) == ("completed", 1)


async def test_a_childs_reports_grow_with_its_calls_and_not_their_square(world):
    calls = [call("pay", x="x" * 900)] * 30
    clerk = agent(calls, "Done.", name="clerk", tools=[recorder(concurrency_safe=True)])
    async with world.serve(boss_of(clerk)) as client:
        reply = await client.start("boss", "go", session=world.session)
        pending = (await parked_status(client, world.session))["pending"]
        for waiting in pending:
            await reply.deny(waiting["id"])
        await reply.result()
        history = await client.temporal.get_workflow_handle(world.session).fetch_history()

    assert len(pending) == 30
    assert sum(event.ByteSize() for event in history.events) < 30 * 6000
