"""The client without `await`. The worker runs on the test's loop, and the users on threads."""

import asyncio
import gc
import inspect
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import pytest
from flask import Flask
from werkzeug.serving import make_server

from perdure import (
    InputRefused,
    ServerUnavailable,
    StoreError,
    SyncClient,
    SyncReply,
)
from perdure.testing import call
from tests.support.common import agent, both_stores, recorder, until
from tests.support.forking import run_forked

FORKED = "This process was forked from one that had connected"


def connect(world, **options):
    return SyncClient.connect(world.address, store=world.store, task_queue=world.queue, **options)


def payer(pay):
    return agent(lambda request: call("pay", x=request.messages[0].text), "Paid.", tools=[pay])


def client_threads():
    return {thread for thread in threading.enumerate() if thread.name == "perdure-client"}


def parameters(method):
    return [(p.name, p.kind, p.default) for p in inspect.signature(method).parameters.values()]


async def test_it_has_every_public_name_and_parameter_of_the_async_client(world):
    async with world.connect() as client:
        reply = client._starter.handle("session", "reply", None)
        with connect(world) as sync:
            for theirs, ours in [(client, sync), (reply, SyncReply(reply, sync))]:
                # `temporal` is the SDK's own client, which has no form without `await`.
                for name in {name for name in dir(theirs) if name[0] != "_"} - {"temporal"}:
                    one, other = getattr(theirs, name), getattr(ours, name)
                    if not callable(one):
                        assert one == other
                        continue
                    assert parameters(one) == parameters(other), name
                    assert not inspect.iscoroutinefunction(other), name
                    assert other.__name__ == name


@both_stores
async def test_many_threads_of_a_wsgi_server_share_one(world):
    pay, app, users = recorder(), Flask(__name__), [f"{world.session}-{n}" for n in range(8)]
    together = threading.Barrier(len(users), timeout=40)

    @app.post("/ask/<user>")
    def ask(user):
        together.wait()
        reply = sync.start("helper", user, session=user, owner=user)
        return (f"{event.type}\n" for event in reply.events(until="parked"))

    @app.post("/approve/<user>")
    def approve(user):
        [waiting] = sync.pending(owner=user)
        reply = sync.reply(waiting.session)
        reply.confirm(waiting.id, by=user)
        return f"{reply.result().text} {sync.history(user)[0].text}"

    def visit(user):
        def post(path):
            url = f"http://127.0.0.1:{server.port}/{path}/{user}"
            with build_opener(ProxyHandler({})).open(url, b"", timeout=60) as response:
                return response.read().decode()

        return post("ask").split()[-1], post("approve")

    server = make_server("127.0.0.1", 0, app, threaded=True)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    try:
        async with world.serve(payer(pay)):
            with ThreadPoolExecutor(len(users)) as visitors, connect(world, lazy=True) as sync:
                visits = [asyncio.wrap_future(visitors.submit(visit, user)) for user in users]
                seen = await asyncio.gather(*visits)
    finally:
        server.shutdown()
    assert seen == [("REQUIRE_USER_CONFIRM", f"Paid. {user}") for user in users]
    assert sorted(pay.runs) == users


async def test_iterators_that_are_abandoned_closed_or_cut_off(world):
    async with world.serve(payer(recorder())):
        sync = connect(world)
        feed = sync._thread.run(feed_of)
        news = sync.watch(session=world.session)
        reply = await asyncio.to_thread(sync.start, "helper", "1", session=world.session)
        assert (await asyncio.to_thread(next, news)).type == "reply.started"
        with pytest.raises(InputRefused, match="after is -1"):
            next(reply.events(-1))

        abandoned = reply.events()
        assert next(abandoned).type == "REPLY_START"
        assert feed._readers
        del abandoned
        await until(lambda: not feed._readers)

        offset = (await asyncio.to_thread(reply.wait)).offset
        closed = reply.events(offset)
        reading = asyncio.create_task(asyncio.to_thread(list, closed))
        await until(lambda: feed._readers)
        closed.close()
        assert await reading == []
        await until(lambda: not feed._readers)

        waits = [reply.result, lambda: list(reply.events()), lambda: list(news)]
        waiting = asyncio.gather(*map(asyncio.to_thread, waits), return_exceptions=True)
        await until(lambda: len(feed._readers.get(reply.id, ())) == 2)
        sync.close()
        assert [type(error) for error in await waiting] == [StoreError] * 3
    for use in (sync.sessions, reply.status, reply.events, lambda: next(news)):
        with pytest.raises(StoreError, match="has been closed"):
            use()
    sync.close()


async def feed_of(client):
    return client._store.feed


async def test_no_thread_outlives_its_client(world):
    before = client_threads()
    with pytest.raises(ServerUnavailable):
        SyncClient.connect("127.0.0.1:9", store=world.store)
    assert client_threads() <= before

    news = connect(world).watch()
    gc.collect()
    assert news._owner.sessions() == []
    del news
    await until(lambda: client_threads() <= before)


@both_stores
async def test_ctrl_c_forks_and_exit(world):
    program = Path(__file__).with_name("sync_program.py")
    async with world.serve(payer(recorder())):
        env = os.environ | world.env
        done = await asyncio.to_thread(run_forked, [program, world.session], env=env, timeout=120)
    assert (done.returncode, done.stderr) == (0, ""), done.stdout + done.stderr
    assert done.stdout.splitlines() == [
        "first used in a child: parked",
        "Ctrl-C in result",
        "Ctrl-C in events",
        "Paid., and no event was lost",
        *[FORKED] * 3,
        "the parent goes on: 1",
        *[FORKED] * 2,
        "The main thread has ended",
    ]
