"""Whoever dies between a commit and its delivery, all arrives in order and takes effect once."""

import asyncio
import os
import time
from contextlib import asynccontextmanager, suppress
from itertools import groupby

import pytest
from sqlalchemy import select

from perdure.store import schema
from tests.support.common import both_stores, results_of, until
from tests.support.forking import run_forked
from tests.support.processes import ROOT, WorkerProcess

APP = "tests.crashes.outbox_app"


class Stage:
    def __init__(self, world, folder):
        self.session, self.folder = world.session, folder
        self.env = world.env | {"FOLDER": str(folder)}

    def trap(self, point):
        (self.folder / point).touch()

    def reached(self, prefix):
        lines = (self.folder / "reached").read_text().splitlines()
        return [line.removeprefix(prefix).strip() for line in lines if line.startswith(prefix)]

    async def die_sending(self, act, point):
        """The point is the sender's alone: a worker that sent a signal again would take a trap."""
        command, env = ["-m", APP, act, self.session], os.environ | self.env | {"DIES_AT": point}
        done = await asyncio.to_thread(run_forked, command, env=env, cwd=ROOT)
        assert done.returncode == -9, done

    @asynccontextmanager
    async def worker(self, **env):
        """One that is started again whenever it has been killed."""

        async def revive():
            while True:
                await process.exited(timeout=None)
                with suppress(AssertionError):  # a trap has killed it as it came up
                    await process.start()

        async with WorkerProcess(APP, self.env | env, heartbeat_timeout=2) as process:
            reviving = asyncio.create_task(revive())
            try:
                yield
            finally:
                reviving.cancel()


@pytest.fixture
def stage(world, tmp_path):
    return Stage(world, tmp_path)


async def play(stage, client, sender_dies, sweeper_dies=lambda: None):
    """Nothing here reads through Temporal, so only the outbox can move the work on."""

    async def until_calls(states):
        async def are_there():
            return [call.state for call in await client.calls(stage.session)] == states

        await until(are_there)

    async def is_empty():
        return not await client._store.read(lambda tx: tx.execute(select(schema.outbox)).all())

    await client.start("helper", "Go.", session=stage.session)
    await until_calls(["asking"])
    sweeper_dies()
    await stage.die_sending("confirm", sender_dies)
    await until_calls(["finished", "submitted"])
    await stage.die_sending("submit", sender_dies)
    await until_calls(["finished", "finished", "allowed"])
    await stage.die_sending("queue", "after commit")
    await stage.die_sending("steer", sender_dies)
    await until(lambda: "second" in stage.reached("told"))
    await stage.die_sending("batch", "after commit")
    await until(lambda: "item" in stage.reached("read"))
    await until(is_empty)

    told = [text for text, _ in groupby(stage.reached("told"))]  # each comes at least once
    assert told == ["pay", "sign", "steering", "first", "second"]
    history = await client.history(stage.session)
    assert [m.text for m in history if m.role == "user"] == ["Go.", "steering", "first", "second"]
    assert (await results_of(client, stage.session))["call_2"].text == "signed"
    assert [len(call.decisions) for call in await client.calls(stage.session)] == [1, 1, 0]
    assert stage.reached("paid") == ["1"] and len(await client.sessions()) == 2


@both_stores
@pytest.mark.parametrize("point", ["before signal", "after signal"])
async def test_the_sender_is_killed(world, stage, point):
    async with world.connect() as client, stage.worker():
        await play(stage, client, point)


@both_stores
async def test_the_sweeper_is_killed_at_each_point(world, stage):
    points = ["after take", "before split", "after split", "told sign", "before finish"]
    points += ["before start", "after start", "before batch", "after batch"]

    def set_traps():
        for point in points:
            stage.trap(point)

    async with world.connect() as client, stage.worker():
        await play(stage, client, "before signal", set_traps)
    assert [point for point in points if (stage.folder / point).exists()] == []


@both_stores
@pytest.mark.parametrize("skew", [-60, 60])
async def test_a_worker_whose_clock_is_off_changes_no_result(world, stage, skew):
    async with world.connect() as client, stage.worker(SKEW=str(skew)):
        began = time.time()
        polling, timed = [await client.start(name, "Go.") for name in ("poller", "timed")]
        wakes_at = (await polling.wait()).wakes_at.timestamp()
        [waiting] = (await timed.wait()).pending
        ended = time.time()

        assert began + 30 <= wakes_at <= ended + 30 and began + 45 <= waiting.deadline <= ended + 45
        # Rate limits take back the permits of a worker that does not count as live.
        assert len(await client.workers()) == 1
        await timed.confirm(waiting.id)
        await timed.result()
        [listed] = await client.replies(timed.session)
        assert began <= listed.created_at.timestamp() <= listed.ended_at.timestamp() <= time.time()
        await polling.interrupt()
    assert (stage.reached("poll"), stage.reached("paid")) == ([""], ["2"])
