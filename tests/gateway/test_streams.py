"""Streams: resuming, keep-alives, slow readers, limits, and the end of a caller's rights."""

import asyncio
import socket
from datetime import timedelta
from urllib.parse import urlsplit

import pytest
from fastapi import HTTPException, Request

from perdure import Limits, Reply
from perdure.gateway import EventStream, Principal, api_router
from perdure.gateway.access.lists import Lists
from perdure.gateway.http import sse
from perdure.store.feeds import news_feed
from tests.gateway.conftest import frames_of, gateway_on
from tests.gateway.shop import outcome, say, shop
from tests.support.common import until


@pytest.fixture(autouse=True)
def brisk(monkeypatch):
    monkeypatch.setattr(sse, "RECHECK_SECONDS", 0.1)
    monkeypatch.setattr(sse, "KEEP_ALIVE_SECONDS", 0.1)


async def parked(http, session, text="note"):
    """The path of the events of a reply that waits."""
    reply_id = (await say(http, session, text))["reply_id"]
    return f"/v1/sessions/{session}/replies/{reply_id}/events"


async def take(frames, count):
    return [await anext(frames) for _ in range(count)]


async def test_a_stream_resumes_on_another_gateway(gateway, world):
    async with gateway(shop()) as one, world.connect() as client, gateway_on(client) as other:
        token = await one.token("alice", "user")
        here, there = await one.http(token), await other.http(token)
        path = await parked(here, world.session)
        async with here.stream("GET", path) as stream:
            assert stream.headers["content-type"].startswith("text/event-stream")
            raw = b""
            async for chunk in stream.aiter_bytes():
                if (raw := raw + chunk).count(b": ping\n\n") >= 3 and b"REQUIRE_USER" in raw:
                    break
        assert b"\r" not in raw

        before = [f async for f in frames_of(await here.get(path, params={"until": "parked"}))]
        last = {"Last-Event-ID": before[-1]["id"]}
        async with there.stream("GET", path, headers=last) as stream:
            await there.post(f"/v1/sessions/{world.session}/calls/call_1/confirm")
            after = [frame async for frame in frames_of(stream)]
        assert [int(f["id"]) for f in before + after] == list(range(1, len(before + after) + 1))
        assert after[-1]["data"]["finished_reason"] == "completed"
        assert outcome(await here.get(path, headers={"Last-Event-ID": after[-1]["id"]})) == 204


async def test_news_is_only_of_what_the_caller_may_see_and_resumes(gateway, world):
    async with gateway(shop()) as g:
        alice, bob = await g.caller("alice", "user"), await g.caller("bob", "user")
        maria = await g.caller("maria", "manager")

        def told(frames):
            return [(f["data"]["session"][-1], f["data"]["type"]) for f in frames]

        async with alice.stream("GET", "/v1/watch") as hers, maria.stream("GET", "/v1/watch") as m:
            await say(bob, f"{world.session}b", "refund 5")
            await say(alice, f"{world.session}a", "refund 5000")
            own = await take(frames_of(hers), 2)
            assert told(own) == [("a", "reply.started"), ("a", "call.waiting")]
            await maria.post(f"/v1/sessions/{world.session}a/calls/call_1/deny")
            seen = []
            async for frame in frames_of(m):
                if (seen := [*seen, *told([frame])])[-1][1] == "reply.ended":
                    break
        ending = [("a", "call.answered"), ("a", "reply.ended")]
        assert seen[-3:] == [("a", "call.waiting"), *ending] and {id for id, _ in seen} == {"a"}

        async with alice.stream("GET", "/v1/watch", headers={"Last-Event-ID": own[-1]["id"]}) as s:
            await say(alice, f"{world.session}c", "Hi")
            assert told(await take(frames_of(s), 3)) == [*ending, ("c", "reply.started")]


async def test_a_watcher_that_falls_behind_is_told_and_can_resume(gateway, world, monkeypatch):
    has_fallen_behind = asyncio.Event()
    monkeypatch.setattr(news_feed, "_MOST_KEPT", 2)
    monkeypatch.setattr(Lists, "_may_see", lambda *_: has_fallen_behind.wait())

    async def make_news(client, total):
        await (await client.start("shop", "Hi")).result()
        await until(lambda: client._store.news._count == total)

    async with gateway(shop()) as g:
        alice = await g.caller("alice", "user")
        async with alice.stream("GET", "/v1/watch") as stream:
            await make_news(g.client, total=2)  # the watcher takes the first item, and stalls
            await make_news(g.client, total=4)
            has_fallen_behind.set()
            first, last = [frame async for frame in frames_of(stream)]
        assert (last["data"]["status"], last["data"]["code"]) == (503, "fell_behind")

        async with alice.stream("GET", "/v1/watch", headers={"Last-Event-ID": first["id"]}) as rest:
            seen = [first, *await take(frames_of(rest), 3)]
    assert [frame["data"]["type"] for frame in seen] == ["reply.started", "reply.ended"] * 2


async def test_a_stream_ends_with_its_callers_rights(gateway, world):
    async with gateway(shop()) as g:
        alice, admin = await g.caller("alice", "user"), await g.caller("adam", "admin", t="acme")
        path = await parked(alice, world.session)

        async def last_frame(http, then):
            async with http.stream("GET", path) as stream:
                assert stream.status_code == 200
                await then()
                frames = [frame async for frame in frames_of(stream)]
            assert "REPLY_END" not in str(frames)
            return frames[-1]["event"], frames[-1]["data"]["status"]

        assert await last_frame(alice, lambda: g.client.revoke_token("alice")) == ("problem", 401)
        assert outcome(await alice.get(path)) == (401, "unauthenticated")

        async def move_to_another_tenant():
            await g.client.update_session(world.session, labels={"t": "globex"})
            await asyncio.sleep(2 * sse.RECHECK_SECONDS)
            await g.client.interrupt(world.session)

        await g.client.update_session(world.session, labels={"t": "acme"})
        assert await last_frame(admin, move_to_another_tenant) == ("problem", 404)

        brief = await g.client.create_token("eve", roles=["user"], expires_in=timedelta(seconds=1))
        # On a slow machine the token has expired before the stream can open.
        assert '"status":401' in (await (await g.http(brief)).get("/v1/watch")).text


@pytest.mark.parametrize(("error", "status"), [(HTTPException(401), 401), (KeyError("hush"), 500)])
async def test_a_stream_says_why_it_ends_whatever_is_raised(world, error, status):
    callers = [Principal("alice", ["user"])]

    async def authenticate(request):
        if not callers:
            raise error
        return callers.pop()

    async with world.connect() as client, gateway_on(client, authenticate=authenticate) as g:
        stream = await (await g.http()).get("/v1/watch")
    [last] = [frame async for frame in frames_of(stream)]
    assert (last["event"], last["data"]["status"]) == ("problem", status)
    assert "hush" not in stream.text


async def test_a_wait_ends_when_its_caller_leaves_or_the_gateway_stops(gateway, world, monkeypatch):
    waits = []

    async def for_ever(reply):
        waits.append(reply)
        try:
            await asyncio.Future()
        finally:
            waits.remove(reply)

    async with gateway(shop()) as g:
        alice = await g.caller("alice", "user")
        path = (await parked(alice, world.session)).removesuffix("/events") + "?wait=300"
        monkeypatch.setattr(Reply, "wait", for_ever)
        leaving, staying = (asyncio.create_task(alice.get(path)) for _ in "12")
        await until(lambda: len(waits) == 2)
        leaving.cancel()
        await until(lambda: len(waits) == 1)
        g.app.state.service.stopping.set()
        assert (await staying).json()["status"] == "parked"


async def test_a_reader_that_stalls_holds_up_its_frames_and_one_that_leaves_closes_them(world):
    made, closed, routes = 0, asyncio.Event(), api_router()

    @routes.get("/flood")
    async def flood(request: Request):
        async def frames():
            nonlocal made
            try:
                for made in range(1000):  # noqa: B007
                    yield b"data: " + b"x" * 2**20 + b"\n\n"
            finally:
                closed.set()

        return EventStream(request, frames())

    async with world.connect() as client, gateway_on(client) as g:
        g.app.include_router(routes)
        token = await g.token("alice", "user")
        with socket.create_connection(("127.0.0.1", urlsplit(g.url).port)) as reader:
            request = f"GET /flood HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {token}\r\n\r\n"
            reader.sendall(request.encode())
            await until(lambda: made)
            await asyncio.sleep(0.3)
            assert made < 64
        await closed.wait()


async def test_limits_hold_for_each_caller(world):
    limits = Limits(open_streams=1, requests_per_minute=20, request_bytes=1000)
    async with world.connect(limits=limits) as client, gateway_on(client, agents=["shop"]) as g:
        alice, bob = await g.caller("alice", "user"), await g.caller("bob", "user")

        async def opens(http):
            async with http.stream("GET", "/v1/watch") as stream:
                return stream.status_code

        async with alice.stream("GET", "/v1/watch"):
            assert (await opens(alice), await opens(bob)) == (429, 200)
            said = {"id": "m", "role": "user", "content": "Hi"}
            run = {"threadId": world.session, "runId": "r", "messages": [said]}
            assert (await alice.post("/v1/agents/shop/ag-ui", json=run)).status_code == 429
            assert await client.sessions() == []

        async def opens_again():
            return await opens(alice) == 200

        await until(opens_again)

        async def chunks():
            for _ in range(3):
                yield b" " * 400

        path, as_json = "/v1/sessions/s/messages", {"Content-Type": "application/json"}
        for content in (b" " * 1001, chunks()):
            large = await bob.post(path, content=content, headers=as_json)
            assert outcome(large) == (413, "limit_exceeded") and "request_bytes" in large.text
        assert outcome(await bob.post(path, data={"a": "b"})) == (415, "unsupported_media_type")
        assert outcome(await bob.post(path, content="{", headers=as_json))[0] == 422
        assert outcome(await bob.put(path)) == (405, "method_not_allowed")

        answers = [await alice.get("/v1/agents") for _ in range(40)]
        refusal = next(answer for answer in answers if answer.status_code != 200)
        assert outcome(refusal) == (429, "too_many_requests")
        assert 1 <= int(refusal.headers["retry-after"]) <= 3
        assert outcome(await bob.get("/v1/agents")) == 200
