"""What `configure` returns governs its own reply everywhere, and no other."""

import asyncio
import logging
import threading

import pytest
from sqlalchemy import select

from perdure import (
    Agent,
    ConfigurationError,
    Limits,
    MCPServer,
    Middleware,
    PermissionRule,
    ReplyFailed,
    Toolset,
    Usage,
)
from perdure.runtime import reply_agents
from perdure.store import schema
from perdure.testing import ScriptedModel, call
from tests.models.servers import FakeProvider, HttpError
from tests.support.common import (
    agent,
    both_executions,
    both_stores,
    events_of,
    recorder,
    results_of,
    until,
)
from tests.toolsets.mcp_server import Rig


def test_replace_gives_a_checked_copy():
    original = agent("Hi.", tools=[recorder()], max_iters=3, output_type=int, confirm_timeout=5)

    copy = original.replace(max_iters=4, output_type=None)

    assert original.differences(copy) == ["output_type", "max_iters"]
    assert (original.max_iters, copy.max_iters, copy.output_tool) == (3, 4, None)
    with pytest.raises(ConfigurationError, match="max_iters is 0"):
        original.replace(max_iters=0)
    with pytest.raises(ConfigurationError, match=r"no setting 'prompt'.*system_prompt"):
        original.replace(prompt="Hi")


@pytest.mark.parametrize("setting", [{"configure": "x"}, {"deps": 1}, {"answered_by": ["a"]}])
def test_a_wrong_setting_is_named(setting):
    with pytest.raises(ConfigurationError, match=next(iter(setting))):
        agent(**setting)


@both_stores
@both_executions
async def test_each_tenant_gets_its_own_model_tools_and_rules(world, execution):
    pay, runs = recorder(), []

    async def for_tenant(base, ctx):
        runs.append((ctx.owner, ctx.labels, ctx.metadata))
        tenant = ctx.labels["tenant"]
        model = ScriptedModel(call("pay", x=tenant), "Done.", name=f"model-of-{tenant}")
        if tenant == "free":
            return base.replace(model=model, tools=[])
        return base.replace(model=model, rules=[{"tool_name": "pay", "behavior": "allow"}])

    async with world.serve(agent(tools=[pay], configure=for_tenant, execution=execution)) as client:
        tenants = ["gold", "free"]
        starts = (
            client.start("helper", "go", owner="al", labels={"tenant": t}, metadata={"n": 1})
            for t in tenants
        )
        replies = await asyncio.gather(*starts)
        for tenant, reply in zip(tenants, replies, strict=True):
            models = {e.model_name for e in await events_of(reply) if e.type == "MODEL_CALL_START"}
            assert models == {f"model-of-{tenant}"}

        assert pay.runs == ["gold"]
        assert "no tool 'pay'" in (await results_of(client, replies[1].session))["call_1"].text
        assert sorted(runs, key=str) == [("al", {"tenant": t}, {"n": 1}) for t in sorted(tenants)]


async def test_it_makes_sub_agents_and_sets_their_ceiling(world):
    pay, mail, threads = recorder(permission="allow"), recorder("mail", permission="allow"), []

    def for_tenant(base, ctx):
        threads.append(threading.current_thread())
        turns = [call("pay"), call("mail", x=ctx.owner)], "Did it."
        clerk = agent(*turns, name="clerk", tools=[pay, mail])
        no_pay = PermissionRule(tool_name="pay", behavior="deny")
        return base.replace(tools=[clerk.as_tool()], rules=[no_pay])

    boss = agent(call("clerk", task="Go."), "Done.", configure=for_tenant)
    async with world.serve(boss) as client:
        reply = await client.start("helper", "go", owner="al")
        await reply.result()

        assert (await results_of(client, reply.session))["call_1"].text == "Did it."
        assert (pay.runs, mail.runs) == ([], ["al"])
        assert len(threads) == 1 and threads[0] is not threading.current_thread()
        assert [(a.name, a.tools) for a in await client.agents()] == [("helper", [])]


async def test_it_sets_the_loop_the_budget_and_the_middleware(world):
    ended = []

    class Note(Middleware):
        async def on_reply_end(self, ctx, result):
            ended.append(result.finished_reason)

    def by_metadata(base, ctx):
        return base.replace(middleware=[Note()], **ctx.metadata)

    turn = [call("pay"), Usage(input_tokens=5)]
    tools = [recorder(permission="allow")]
    async with world.serve(agent(turn, turn, tools=tools, configure=by_metadata)) as client:
        for settings in ({"max_iters": 1}, {"token_budget": 5}):
            await (await client.start("helper", "go", metadata=settings)).result()

    assert ended == ["exceed_max_iters", "exceed_token_budget"]


async def hang(base, ctx):
    await asyncio.Event().wait()


@pytest.mark.parametrize(
    ("broken", "cause"),
    [
        (lambda base, ctx: ctx.labels["tenant"], "configure of agent 'helper' raised KeyError"),
        (lambda base, ctx: None, "returned NoneType. Return the agent"),
        (lambda base, ctx: base.replace(mode="wrong"), "mode is 'wrong'"),
        (lambda base, ctx: base.replace(model="openai:x"), "OPENAI_API_KEY is not set"),
        (lambda base, ctx: __import__("sys").exit(1), "SystemExit"),
        (hang, "did not finish within the limit setup_seconds=5"),
    ],
)
async def test_one_that_fails_ends_its_reply_with_the_cause_and_can_be_resumed(
    world, broken, cause
):
    tries = []

    def configure(base, ctx):
        tries.append(ctx.reply_id)
        return broken(base, ctx) if len(tries) == 1 else base

    helper = agent(lambda request: f"re {request.messages[-1].text}", configure=configure)
    async with world.serve(helper, limits=Limits(setup_seconds=5)) as client:
        with pytest.raises(ReplyFailed, match=cause):
            await (await client.start("helper", "hi", session=world.session)).result()
        assert helper.model.requests == []

        assert (await (await client.resume(world.session)).result()).text == "re hi"


async def test_an_interrupt_stops_the_wait_for_one_that_hangs(world):
    async with world.serve(agent(configure=hang), limits=Limits(setup_seconds=600)) as client:
        reply = await client.start("helper", "hi")
        await reply.interrupt()
        assert (await reply.result()).finished_reason == "interrupted"


async def test_another_worker_runs_it_again_and_a_changed_answer_acts_like_a_deploy(world):
    def serve(answer):
        model = ScriptedModel(call("pay"), answer)
        return world.serve(agent(tools=[recorder()], configure=lambda a, _: a.replace(model=model)))

    async with serve("Old.") as client:
        await (await client.start("helper", "go", session=world.session)).wait()
    async with serve("New.") as client:
        await (reply := await client.reply(world.session)).confirm("call_1")
        assert (await reply.result()).text == "New."


async def test_a_tenants_key_is_sent_to_its_provider_and_kept_nowhere(world, caplog, capfd):
    keys = {"acme": "sk-acme-0123456789", "zeta": "sk-zeta-0123456789"}
    caplog.set_level(logging.INFO)

    def echo_key(request):
        return HttpError(401, f"Wrong key: {request.headers['authorization']}")

    with FakeProvider("Hello.", echo_key) as server:

        def for_tenant(base, ctx):
            return base.replace(model=server.model(api_key=keys[ctx.owner]))

        async with world.serve(
            Agent("helper", model="openai:none", configure=for_tenant)
        ) as client:
            await (first := await client.start("helper", "hi", owner="acme")).result()
            with pytest.raises(ReplyFailed, match=r"Wrong key: Bearer \*\*\*"):
                await (second := await client.start("helper", "hi", owner="zeta")).result()
            tables = schema.metadata.tables.values()
            kept = await client._store.read(
                lambda tx: [tuple(row) for t in tables for row in tx.execute(select(t))]
            )
            for reply in (first, second):
                history = await client.temporal.get_workflow_handle(reply.session).fetch_history()
                kept.append([event.SerializeToString() for event in history.events])

    sent = [request.headers["authorization"] for request in server.requests]
    assert sent == [f"Bearer {key}" for key in keys.values()]
    everything = repr([kept, capfd.readouterr()])
    assert "Wrong key" in everything
    assert "0123456789" not in everything + caplog.text


async def test_tenants_with_the_same_mcp_address_each_use_their_own_credentials(world, tmp_path):
    with Rig(tmp_path) as rig:
        rig.start_http()
        rig.set("token", "token-of-acme")

        def for_tenant(base, ctx):
            headers = {"Authorization": f"Bearer token-of-{ctx.owner}"}
            return base.replace(tools=[MCPServer.http(rig.url, headers)])

        turns = call("append", text="a"), "Done."
        helper = agent(*turns, configure=for_tenant, mode="bypass", max_retries=0)
        async with world.serve(helper) as client:
            await (await client.start("helper", "go", owner="acme")).result()
            with pytest.raises(ReplyFailed, match="401"):
                await (await client.start("helper", "go", owner="zeta")).result()

        assert rig.ledger == ["a"]


async def test_what_it_connected_is_closed_once_no_reply_uses_it(world, monkeypatch):
    monkeypatch.setattr(reply_agents, "IDLE_SECONDS", 0.05)
    release, closed = asyncio.Event(), []

    class Connection(Toolset):
        def __init__(self, name):
            self.name = name

        async def tools(self):
            return []

        async def aclose(self):
            closed.append(self.name)

    async def answer(request):
        if request.messages[0].text == "slow":
            await release.wait()
        return "Done."

    def delegate(request):
        return call("clerk", task=request.messages[0].text)

    served, shared = Connection("served"), Connection("shared")

    def for_tenant(base, ctx):
        own = [served, shared, Connection(ctx.owner)]
        return base.replace(tools=[agent(model=model, name="clerk", tools=own).as_tool()])

    model = ScriptedModel(answer)
    helper = agent(delegate, "Done.", tools=[served], configure=for_tenant)
    async with world.serve(helper) as client:
        slow = await client.start("helper", "slow", owner="slow")
        await until(lambda: model.requests)
        closed.clear()
        await (await client.start("helper", "quick", owner="quick")).result()
        await until(lambda: "quick" in closed)
        assert set(closed) == {"quick"}

        release.set()
        await slow.result()
        await until(lambda: {"slow", "shared"} <= set(closed))
        assert "served" not in closed
