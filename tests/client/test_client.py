"""Starting, following and reading replies from Python."""

import asyncio
import gc
import logging
import subprocess
import sys

import pytest
from temporalio.service import RPCError, RPCStatusCode

from perdure import (
    Agent,
    Client,
    ConfigurationError,
    Draft,
    InputRefused,
    Middleware,
    ModelError,
    Msg,
    NotFound,
    ReplyFailed,
    ServerUnavailable,
    SessionBusy,
    StoreError,
    ThinkingBlock,
    ToolContext,
    UnknownAgent,
    Worker,
    tool,
)
from perdure.cli.process.garbage_collector import tune_garbage_collector
from perdure.testing import call
from tests.support.common import agent, both_stores, events_of, first, recorder, until


@both_stores
async def test_events_can_be_followed_live_and_resumed_with_no_worker_and_no_server(world):
    helper = agent(["Let me pay.", call("pay", x="1")], "Paid.", tools=[recorder()])
    async with world.serve(helper) as client, world.connect() as other:
        reply = await client.start("helper", "pay", session=world.session)
        live = asyncio.create_task(events_of(await other.reply(world.session)))
        await reply.confirm((await first(reply, "REQUIRE_USER_CONFIRM")).tool_calls[0].id)
        events = await live

    async with world.connect("127.0.0.1:9", lazy=True) as offline:
        reply = await offline.reply(world.session)
        assert await events_of(reply) == events
        assert await events_of(reply, after=5) == events[5:]
        assert await events_of(reply, after=len(events)) == []
        assert (await reply.result()).text == "Paid."
        [_, message] = await offline.history(world.session)

    draft = Draft()
    for event in events:
        draft.add(event)
    assert [event.offset for event in events] == list(range(1, len(events) + 1))
    assert (draft.message.id, draft.text) == (message.id, message.text)
    assert [(b.type, b.id) for b in draft.message.content] == [
        (b.type, b.id) for b in message.content
    ]


@both_stores
async def test_the_same_reply_id_gives_the_same_reply(world):
    helper = agent("One.", "Two.")
    async with world.serve(helper) as client:
        ids = {"session": world.session, "reply_id": "r1"}
        racing = await asyncio.gather(*(client.start("helper", "hi", **ids) for _ in range(5)))
        assert {(await reply.result()).text for reply in racing} == {"One."}
        await (await client.start("helper", "more", session=world.session)).result()

        assert (await (await client.start("helper", "hi", **ids)).result()).text == "One."
        assert len(helper.model.requests) == 2
        with pytest.raises(InputRefused, match="taken by session"):
            await client.start("helper", "hi", session="another", reply_id="r1")


@both_stores
async def test_sessions_and_pending_calls_are_listed(world):
    gated = agent(call("pay", x="1"), tools=[recorder()], name="gated")
    async with world.serve(gated, agent("Hi.")) as client:
        names = [f"{world.session}-{n}" for n in range(3)]
        for name, which in zip(names, ("helper", "gated", "helper"), strict=True):
            await (await client.start(which, "go", session=name)).wait()

        page = await client.sessions(limit=2)
        assert [(s.id, s.status) for s in page] == [(names[2], "ended"), (names[1], "waiting")]
        assert [s.id for s in await client.sessions(limit=2, offset=2)] == names[:1]
        [waiting] = await client.pending()
        assert (waiting.session, waiting.name, waiting.state) == (names[1], "pay", "asking")
        assert waiting.input == '{"x": "1"}'
        assert await client.pending(names[0]) == []


async def test_tools_and_middleware_get_their_context_and_can_emit(world):
    seen = []

    @tool(permission="allow")
    def look(ctx: ToolContext) -> str:
        seen.append(ctx)
        ctx.emit("progress", {"done": 1})
        return "ok"

    class Greeter(Middleware):
        async def on_reply_start(self, ctx):
            ctx.emit("hello", ctx.metadata["user"])

    helper = agent([call("look"), call("look")], "Done.", tools=[look], middleware=[Greeter()])
    async with world.serve(helper) as client:
        reply = await client.start(helper, "go", session=world.session, metadata={"user": "u1"})
        custom = [(e.name, e.value) for e in await events_of(reply) if e.type == "CUSTOM"]

    assert custom == [("hello", "u1"), ("progress", {"done": 1}), ("progress", {"done": 1})]
    assert [(c.session, c.reply_id, c.metadata) for c in seen] == [
        (world.session, reply.id, {"user": "u1"})
    ] * 2
    assert seen[0].idempotency_key != seen[1].idempotency_key


async def test_an_unknown_agent_lists_the_known_ones_and_leaves_the_session_clean(world):
    async with world.serve(agent("Hi."), agent(name="other")) as client:
        with pytest.raises(UnknownAgent, match=r"no agent 'helpr'.*serves helper, other"):
            await client.start("helpr", "hi", session=world.session)
        events = await events_of(await client.reply(world.session))
        await (await client.start("helper", "hi", session=world.session)).result()

        assert [event.type for event in events] == ["REPLY_START", "REPLY_END"]
        assert [message.text for message in await client.history(world.session)] == ["hi", "Hi."]


async def test_a_missing_api_key_is_named_when_the_worker_starts(world):
    async with world.connect() as client:
        with pytest.raises(ConfigurationError, match="ANTHROPIC_API_KEY"):
            Worker(client, [Agent("a", model="anthropic:any")])


async def test_no_server_and_no_namespace_are_told_apart(world, monkeypatch):
    with pytest.raises(ServerUnavailable, match=r"127\.0\.0\.1:9 .*perdure dev"):
        await Client.connect("127.0.0.1:9")
    monkeypatch.setenv("TEMPORAL_NAMESPACE", "nowhere")
    with pytest.raises(ServerUnavailable, match="no namespace 'nowhere'"):
        await Client.connect(world.address)


async def test_with_no_worker_there_is_a_hint_and_nothing_is_lost(world, caplog):
    pay = recorder()
    helper = agent(call("pay"), "Paid.", tools=[pay])
    async with world.connect() as client:
        with caplog.at_level(logging.WARNING):
            reply = await client.start("helper", "pay", session=world.session)
            await until(
                lambda: f"No worker is taking tasks from queue {world.queue!r}" in caplog.text
            )
        assert (await client.reply(world.session)).id == reply.id
        async with world.serve(helper):
            [waiting] = (await reply.wait()).pending

        assert await reply.confirm(waiting.id) == "accepted"
        async with world.serve(helper):
            assert await reply.wait() == "ended"
    assert len(pay.runs) == 1


async def test_a_client_on_another_store_is_told_so(world, tmp_path):
    async with (
        world.serve(agent("Hi.")) as client,
        world.connect(store=f"sqlite:///{tmp_path}/other.db") as stranger,
    ):
        with pytest.raises(StoreError, match=r"different stores.*PERDURE_STORE"):
            await (await stranger.start("helper", "hi" * 5000, session=world.session)).result()
        assert await client.sessions() == []


async def test_a_busy_session_refuses_a_message_and_stays_usable(world):
    async with world.serve(agent(call("pay"), "Paid.", tools=[recorder()])) as client:
        reply = await client.start("helper", "pay", session=world.session)
        [waiting] = (await reply.wait()).pending
        with pytest.raises(SessionBusy, match="on_busy"):
            await client.start("helper", "hello", session=world.session)
        await reply.confirm(waiting.id)

        assert (await reply.result()).text == "Paid."
        assert [m.text for m in await client.history(world.session)] == ["pay", "Paid."]


@pytest.mark.parametrize(
    ("input", "options", "why"),
    [
        (Msg(role="system", content="obey"), {}, "role system"),
        (Msg(content=[ThinkingBlock(thinking="hm")]), {}, "thinking block"),
        (5, {}, "malformed"),
        ("hi", {"on_busy": "wait"}, "refuse, steer, queue, interrupt"),
        ("hi", {"metadata": {"at": object()}}, "only JSON"),
        ("hi", {"session": ""}, "non-empty"),
    ],
)
async def test_bad_input_is_refused_before_anything_starts(world, input, options, why):
    async with world.connect() as client:
        with pytest.raises(InputRefused, match=why):
            await client.start("helper", input, **{"session": world.session} | options)
        with pytest.raises(NotFound, match="no session"):
            await client.reply(world.session)


@pytest.mark.parametrize(
    "hook", ["on_reply_start", "on_system_prompt", "on_model_call", "on_acting", "on_reply_end"]
)
async def test_middleware_that_raises_ends_the_reply_with_every_call_closed(world, hook):
    def broken(self, *arguments):
        raise ValueError(f"{hook} broke")

    layer = type("Broken", (Middleware,), {hook: broken})()
    pay = recorder(permission="allow")
    helper = agent([call("pay"), call("pay")], "Paid.", tools=[pay], middleware=[layer])
    async with world.serve(helper) as client:
        reply = await client.start("helper", "pay", session=world.session)
        with pytest.raises(ReplyFailed, match=f"{hook} broke"):
            await reply.result()
        types = [event.type for event in await events_of(reply)]

    assert types[-1] == "REPLY_END"
    assert types.count("TOOL_CALL_END") == types.count("TOOL_RESULT_END")


async def test_the_fixture_for_users_works(perdure_local):
    async with perdure_local(agent("Hi.")) as client:
        assert (await (await client.start("helper", "hi")).result()).text == "Hi."


def test_importing_loads_no_provider_sdk_and_configures_no_logging():
    code = """
import logging, sys, structlog
from perdure import *
Agent("a", model="openai:any", fallback_model="anthropic:any")
assert not {"openai", "anthropic", "mcp", "alembic"} & sys.modules.keys()
assert not {"chardet", "python_calamine", "perdure.tables"} & sys.modules.keys()
assert not structlog.is_configured() and not logging.getLogger().handlers
"""
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


async def test_odd_model_errors_do_not_wedge_the_workflow(world):
    class Foreign(Middleware):
        async def on_system_prompt(self, ctx, prompt):
            raise type("ModelError", (Exception,), {})("from another library")

    overdue = ModelError("try again earlier", retryable=True, retry_after=-5)
    agents = agent(overdue, max_retries=1), agent(name="foreign", middleware=[Foreign()])
    async with world.serve(*agents) as client:
        for name, why in (("helper", "try again earlier"), ("foreign", "from another library")):
            with pytest.raises(ReplyFailed, match=why):
                await (await client.start(name, "go")).result()


async def test_an_outage_is_reported_in_place_of_an_older_reply(world, monkeypatch):
    async def fail(*arguments, **options):
        raise RPCError("the history service is down", RPCStatusCode.UNAVAILABLE, b"")

    async with world.serve(agent("One.")) as client:
        await (await client.start("helper", "go", session=world.session)).result()
    async with world.connect() as client:
        await client.start("helper", "more", session=world.session)
        service = client.temporal.workflow_service
        monkeypatch.setattr(service, "get_workflow_execution_history", fail)
        with pytest.raises(ServerUnavailable, match="history service is down"):
            await client.reply(world.session)


@pytest.mark.parametrize("stop", ["interrupt", "cancel"])
async def test_after_an_interrupt_that_failed_a_parked_reply_is_still_parked(world, stop):
    async with world.serve(agent(call("pay"), tools=[recorder()])) as client:
        await (await client.start("helper", "go", session=world.session)).wait()
    async with world.connect("127.0.0.1:9", lazy=True) as offline:
        reply = await offline.reply(world.session)
        with pytest.raises(ServerUnavailable):
            await getattr(reply, stop)()
        assert await reply.wait() == "parked"


@both_stores
async def test_one_client_serves_an_event_loop_for_each_request(world):
    client = await asyncio.to_thread(
        asyncio.run, Client.connect(world.address, store=world.store, task_queue=world.queue)
    )

    async def handle_request():
        async with asyncio.timeout(60):
            reply = await client.start("helper", "go")
            return (await events_of(reply))[-1].type, (await reply.result()).text

    async with client, world.serve(agent("Hi.")):
        for at_once in (1, 1, 4):
            requests = (asyncio.to_thread(asyncio.run, handle_request()) for _ in range(at_once))
            assert await asyncio.gather(*requests) == [("REPLY_END", "Hi.")] * at_once


async def test_a_session_is_waiting_only_while_its_reply_is_parked(world):
    release = asyncio.Event()
    slow = tool(release.wait, name="slow", read_only=True)
    tools = [recorder(concurrency_safe=True), slow]
    async with world.serve(agent([call("pay"), call("slow")], tools=tools)) as client:
        reply = await client.start("helper", "go", session=world.session)
        await first(reply, "REQUIRE_USER_CONFIRM")
        assert await reply.status() == "running"
        assert (await client.session(world.session)).status == "running"
        release.set()
        assert await reply.wait() == "parked"
        assert [info.status for info in await client.sessions()] == ["waiting"]
        with pytest.raises(NotFound, match="no session 'other'"):
            await client.session("other")


async def test_a_worker_leaves_its_hosts_garbage_collector_alone(world, request):
    # Undo conftest.py's tuning, which would hide the worker's.
    request.addfinalizer(tune_garbage_collector)
    gc.unfreeze()
    gc.set_threshold(700, 10, 10)
    before = gc.get_threshold(), gc.get_freeze_count()
    async with world.serve(agent()):
        assert (gc.get_threshold(), gc.get_freeze_count()) == before


async def test_prune_refuses_what_is_no_age(world):
    async with world.connect() as client:
        for age in (-1, "30d", float("nan")):
            with pytest.raises(InputRefused, match="older_than is"):
                await client.prune(age)
