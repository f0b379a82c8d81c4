"""Owners, labels, lists, snapshots and news."""

import asyncio
import pickle
from contextlib import aclosing

import pytest
from sqlalchemy import insert
from temporalio.client import WorkflowFailureError

from perdure import (
    InputRefused,
    LimitExceeded,
    Msg,
    NotFound,
    PermissionDecision,
    SessionBusy,
    Tool,
    ToolContext,
    tool,
)
from perdure.core.records.session_records import News
from perdure.store import schema
from perdure.store.feeds import news
from perdure.testing import call
from tests.support.common import agent, both_stores, first, recorder, results_of, until

ACME = {"tenant": "acme"}


def ids(items):
    return [item.id for item in items]


@both_stores
async def test_the_first_start_sets_whose_a_session_is_and_sub_agents_inherit_that(world):
    class Look(Tool):
        async def check_permissions(self, input, context):
            return PermissionDecision("allow" if context.owner == "al" else "deny")

        def run(self, ctx: ToolContext, input):
            return [ctx.owner, ctx.labels, ctx.metadata]

    def report(request):
        return request.messages[-1].content[-1].text

    clerk = agent(call("look"), report, name="clerk", tools=[Look("look", "", {})])
    boss = agent(call("clerk", task="Look."), report, "Again.", tools=[clerk.as_tool()])
    session = world.session
    async with world.serve(boss) as client:
        details = {"owner": "al", "labels": ACME, "title": "Refund"}
        reply = await client.start("helper", "go", session=session, metadata={"n": 1}, **details)
        assert (await reply.result()).text == '["al", {"tenant": "acme"}, {"n": 1}]'
        child = await client.session((await first(reply, "CUSTOM")).value["session"])
        assert (child.root, child.owner, child.labels) == (session, "al", ACME)

        with pytest.raises(InputRefused, match="does not belong to 'bo'") as refused:
            await client.start("helper", "mine", session=session, owner="bo", on_busy="steer")
        assert pickle.loads(pickle.dumps(refused.value)).code == "wrong_owner"
        await (await client.start("helper", "more", session=session, labels={"a": "b"})).result()

        assert dict(await client.session(session)).items() >= details.items()
        assert [m.text for m in await client.history(session) if m.role == "user"] == ["go", "more"]


@both_stores
async def test_of_two_owners_who_race_for_an_id_one_gets_it(world):
    async with world.connect() as one, world.connect() as other:
        for number in range(10):
            pairs = (one, "al"), (other, "bo")
            claims = (client.ensure_session(f"s{number}", owner=owner) for client, owner in pairs)
            outcomes = await asyncio.gather(*claims, return_exceptions=True)
            assert sum(isinstance(outcome, InputRefused) for outcome in outcomes) == 1


async def test_the_plain_input_takes_them_too(world):
    async with world.serve(agent("Hi.", "Hi.")) as client:

        def start(**details):
            return client.temporal.execute_workflow(
                "Reply", {"agent": "helper", **details}, id=world.session, task_queue=world.queue
            )

        await start(input="a", owner="al", labels=ACME, title="T")
        with pytest.raises(WorkflowFailureError) as failed:
            await start(input="b", owner="bo")

        assert "does not belong to 'bo'" in failed.value.cause.message
        [info] = await client.sessions(owner="al", labels=ACME)
        assert (info.title, len(await client.replies(info.id))) == ("T", 1)


async def test_a_session_with_no_owner_cannot_be_taken(world):
    async with world.serve(agent("Hi.")) as client:
        await (await client.start("helper", "hi", session=world.session)).result()
        with pytest.raises(InputRefused, match="does not belong"):
            await client.start("helper", "hi", session=world.session, owner="al")


async def test_nor_can_one_that_no_worker_has_opened_yet(world):
    async with world.connect() as client:
        start = {"agent": "helper", "input": "my secret"}
        run = await client.temporal.start_workflow(
            "Reply", start, id=world.session, task_queue=world.queue
        )
        source = await client.ensure_session(f"{world.session}-other")
        for taking in (
            client.start("helper", "hi", session=world.session, owner="bo"),
            client.ensure_session(world.session, owner="bo"),
            client.fork(source.id, to=world.session),
        ):
            with pytest.raises(SessionBusy):
                await taking
        assert ids(await client.sessions()) == [source.id]
        await run.terminate()


@pytest.mark.parametrize(
    ("details", "error", "cause"),
    [
        ({"labels": {str(n): "" for n in range(33)}}, LimitExceeded, "labels=32"),
        ({"labels": {"a": "é" * 129}}, LimitExceeded, "label 'a', 258 bytes.*label_bytes=256"),
        ({"labels": {"a": 1}}, InputRefused, "label 'a' is 1. Give a string"),
        ({"labels": ["a"]}, InputRefused, "labels is a list"),
        ({"labels": {"": "a"}}, InputRefused, "empty name"),
        ({"labels": {"a": "\0"}}, InputRefused, "NUL"),
        ({"title": "x" * 1001}, LimitExceeded, "title_bytes"),
        ({"owner": 7}, InputRefused, "owner is 7"),
    ],
)
async def test_bad_details_change_nothing(world, details, error, cause):
    async with world.connect() as client:
        with pytest.raises(error, match=cause):
            await client.start("helper", "hi", **details)
        assert await client.sessions() == []


@both_stores
async def test_filters_and_pages(world):
    odd = {"it's": '100%_"\\'}
    release = asyncio.Event()

    @tool(read_only=True)
    async def slow():
        await release.wait()

    gated = recorder(concurrency_safe=True)
    cast = [
        agent("Hi.", "Hi.", name="talker"),
        agent(call("pay"), name="payer", tools=[gated], answered_by="manager"),
        agent([call("pay"), call("slow")], name="mixed", tools=[gated, slow]),
    ]
    async with world.serve(*cast) as client:

        async def start(name, agent, **details):
            reply = await client.start(agent, "go", session=f"{world.session}-{name}", **details)
            await (
                until(lambda: client.pending(reply.session)) if agent == "mixed" else reply.wait()
            )

        async def sessions(**filters):
            return "".join(info.id[-1] for info in await client.sessions(**filters))

        async def pending(**filters):
            return "".join(waiting.session[-1] for waiting in await client.pending(**filters))

        await start("a", "talker", owner="al", labels=ACME | odd)
        await start("b", "payer", owner="al", labels=ACME)
        await start("c", "payer", owner="bo", labels={"tenant": "ACME"})
        await start("d", "mixed", labels=ACME)
        await start("a", "talker")

        assert [await sessions(), await sessions(limit=2, offset=1)] == ["adcb", "dc"]
        assert [await sessions(owner="al"), await sessions(agent="payer")] == ["ab", "cb"]
        assert [await sessions(labels=ACME), await sessions(labels=ACME | odd)] == ["adb", "a"]
        assert await sessions(answered_by=["manager"], labels=ACME) == "b"
        assert await sessions(status="waiting", owner="bo") == "c"
        for status, expected in {"ended": "a", "waiting": "cb", "running": "d"}.items():
            assert await sessions(status=status) == expected
        assert [await pending(), await pending(limit=1, offset=1)] == ["bcd", "c"]
        assert [await pending(owner="bo"), await pending(labels=ACME)] == ["c", "bd"]
        assert [await pending(agent="mixed"), await pending(answered_by=["manager"])] == ["d", "bc"]

        changed = await client.update_session(
            f"{world.session}-b", labels=odd, title="T", hidden=True
        )
        assert (changed.owner, changed.labels, changed.title) == ("al", odd, "T")
        assert [await sessions(labels=odd), await pending(labels=ACME)] == ["ab", "d"]
        assert await sessions(hidden=False) == "adc"
        with pytest.raises(NotFound):
            await client.update_session("nobody's", title="T")
        with pytest.raises(InputRefused, match="status is 'parked'"):
            await client.sessions(status="parked")


@both_stores
async def test_history_in_pages_and_replies_with_their_endings(world, monkeypatch):
    monkeypatch.setattr("perdure.store.sessions.transcripts._AT_ONCE", 2)
    session = world.session
    async with world.serve(
        agent("One.", call("pay"), "Two.", call("pay"), tools=[recorder()])
    ) as client:
        await (one := await client.start("helper", ["a", "b", "c"], session=session)).result()
        await (two := await client.start("helper", "d", session=session)).wait()
        await client.start("helper", "steer", session=session, on_busy="steer")
        await two.confirm("call_1")
        await two.result()
        await (three := await client.start("helper", "e", session=session)).wait()

        whole = await client.history(session)
        assert [m.text for m in whole] == ["abc", "One.", "d", "Two.", "steer", "e", ""]
        for limit in (1, 2, 4):
            pages = [
                await client.history(session, limit=limit, offset=o) for o in range(0, 9, limit)
            ]
            assert [message for page in pages for message in page] == whole
        assert [(r.id, r.status, r.finished_reason) for r in await client.replies(session)] == [
            (one.id, "ended", "completed"),
            (two.id, "ended", "completed"),
            (three.id, "parked", None),
        ]


@both_stores
async def test_agents_are_those_of_live_workers(world):
    clerk = agent(name="clerk", tools=[recorder()])
    async with world.serve(agent(tools=[clerk.as_tool()])) as client:
        served = [(a.name, a.tools, a.is_sub_agent) for a in await client.agents()]
    assert served == [("clerk", ["pay"], True), ("helper", ["clerk"], False)]
    async with world.connect() as client:
        assert await client.agents() == []
        assert len(await client.agents(live=False)) == 2


@both_stores
async def test_a_snapshot_and_the_events_after_it_make_the_whole_reply(world):
    release = asyncio.Event()

    @tool(read_only=True)
    async def slow():
        yield "half"
        await release.wait()
        yield " and half"

    turn = ["Let me see.", call("slow"), call("pay")]
    helper = agent(turn, "Done.", "Next.", tools=[slow, recorder(concurrency_safe=True)])
    async with world.serve(helper) as client:
        reply = await client.start("helper", "go", session=world.session)
        await first(reply, "TOOL_RESULT_TEXT_DELTA")
        await first(reply, "REQUIRE_USER_CONFIRM")
        queued = await client.start("helper", "later", session=world.session, on_busy="queue")
        await client.start(
            "helper", Msg(id="m", content="now"), session=world.session, on_busy="steer"
        )

        snapshot = await client.snapshot(world.session)

        assert snapshot.history == await client.history(world.session)
        assert ([m.text for m in snapshot.unread], ids(snapshot.pending)) == (
            ["later", "now"],
            ["call_2"],
        )
        assert snapshot.draft.message.content[-1].text == "half"
        release.set()
        await reply.confirm("call_2")
        async for event in reply.events(snapshot.offset):
            snapshot.draft.add(event)
        assert snapshot.draft.text == "Let me see.\n\nDone."
        assert "half and half" in [
            getattr(block, "output", "") for block in snapshot.draft.message.content
        ]
        await queued.result()
        final = await client.snapshot(world.session)
        assert (final.draft, final.unread, final.pending) == (None, [], [])


@both_stores
async def test_events_up_to_each_pause(world):
    clerk = agent(call("pay"), "Paid.", name="clerk", tools=[recorder()])
    turns = call("pay"), call("clerk", task="Pay."), "Done."
    async with world.serve(agent(*turns, tools=[recorder(), clerk.as_tool()])) as client:
        reply, seen = await client.start("helper", "go"), []
        for _ in range(2):
            seen += [event async for event in reply.events(len(seen), until="parked")]
            assert seen[-1].type == "REQUIRE_USER_CONFIRM"
            assert [event async for event in reply.events(len(seen), until="parked")] == []
            assert [event async for event in reply.events(until="parked")] == seen
            await reply.confirm(seen[-1].tool_calls[0].id)
        seen += [event async for event in reply.events(len(seen), until="parked")]

        assert seen == [event async for event in reply.events()]
        assert (await results_of(client, reply.session))["call_2"].text == "Paid."


@both_stores
async def test_a_watcher_in_another_client_hears_only_of_its_own_sessions(world):
    clerk = agent(call("pay"), "Paid.", name="clerk", tools=[recorder()])
    boss = agent(call("clerk", task="Pay."), "Done.", tools=[clerk.as_tool()])
    async with world.serve(boss) as client, world.connect() as other:
        filters = [{"owner": "al"}, {"labels": ACME}, {"session": world.session}]
        watchers = [other.watch(**one) for one in filters]
        for details in ({"owner": "bo"}, {"owner": "al", "labels": ACME, "session": world.session}):
            reply = await client.start("helper", "go", **details)
            await reply.confirm(call_id := (await reply.wait()).pending[0].id)
            await reply.result()

        late = asyncio.ensure_future(anext(other.watch()))  # the shared feed begins too late
        await asyncio.sleep(0)
        for watcher in watchers:
            async with aclosing(watcher):
                heard = [await anext(watcher) for _ in range(4)]
            assert {(one.session, one.reply_id, one.owner) for one in heard} == {
                (world.session, reply.id, "al")
            }
            assert [(one.type, one.agent, one.call_id) for one in heard] == [
                ("reply.started", "helper", None),
                ("call.waiting", "clerk", call_id),
                ("call.answered", "clerk", call_id),
                ("reply.ended", "helper", None),
            ]
        assert late.cancel()


@both_stores
async def test_news_that_commits_after_later_news_is_not_missed_and_old_news_expires(
    world, monkeypatch
):
    def item(id):
        return News(type="reply.started", session="s", reply_id=str(id), agent="a")

    def add(tx, id, age=0):
        one = item(id)
        row = {"id": id, "at": one.at.timestamp() - age, "session_id": "s"}
        tx.execute(insert(schema.news), row | {"body": schema.encode(one.dump())})

    async with world.connect() as client, aclosing(client.watch()) as watcher:
        await client._store.write(add, 100, age=7200)
        for id in (102, 101, 103):
            await client._store.write(add, id)
            assert (await anext(watcher)).reply_id == str(id)

        monkeypatch.setattr(news, "_SHARE_THAT_CLEANS", 1)
        await client._store.write(lambda tx: news.add(tx.connection, [item("new")], tx.now))
        kept = await client._store.read(lambda tx: news.read(tx.connection, 0, ()))
        assert {one.reply_id for one in kept.values()} == {"101", "102", "103", "new"}
