"""Sleeps, questions, handoffs, skills, schedules, batches, limits and hosts, across a SIGKILL."""

import pytest

from tests.support.common import both_stores, events_of, first, until
from tests.support.processes import WorkerProcess

APP = "tests.crashes.long_work_app"


class Stage:
    def __init__(self, client, worker, env, folder):
        self.client, self.worker, self.env, self.folder = client, worker, env, folder

    def notes(self, name):
        return (self.folder / name).read_text().split() if (self.folder / name).exists() else []

    def go(self):
        (self.folder / "go").touch()


@pytest.fixture
async def stage(world, tmp_path):
    (skill := tmp_path / "skills/kind").mkdir(parents=True)
    (skill / "SKILL.md").write_text("---\ndescription: Manners.\n---\nBe kind.")
    env = world.env | {"FOLDER": str(tmp_path)}
    async with (
        WorkerProcess(APP, env | {"HOST_NAME": "a"}, host="a") as worker,
        world.connect() as client,
    ):
        yield Stage(client, worker, env, tmp_path)


async def test_each_way_of_waiting_and_a_handoff_go_on_once(stage):
    client, names = stage.client, ("poller", "asker", "opener", "student", "sleeper")
    poller, asker, opener, student, sleeper = [await client.start(name, name) for name in names]
    await asker.wait()
    await first(opener, "HANDOFF")
    await until(lambda: stage.notes("polled"))
    wakes_at = (await first(sleeper, "CUSTOM")).value["wakes_at"]

    stage.worker.kill()
    await client.start("asker", "the blue one", session=asker.session, on_busy="steer")
    stage.go()
    await stage.worker.start()

    assert (await poller.result()).text == "exported"
    assert (await asker.result()).text == "the blue one"
    assert (await student.result()).text == "Be kind."
    assert (await opener.result()).handed_to == "closer"
    assert [event.type for event in await events_of(opener)].count("HANDOFF") == 1
    await sleeper.result()
    woke, _ = [event for event in await events_of(sleeper) if event.type == "TOOL_RESULT_END"]
    assert woke.created_at.isoformat() >= wakes_at
    assert sorted(stage.notes("paid")) == ["opener", "sleeper"]


@both_stores
async def test_each_item_of_a_batch_runs_once(stage):
    inputs = [f"item-{number}" for number in range(12)]
    batch = await stage.client.batch("payer", inputs, concurrency=4)

    async def first_four_have_paid():
        calls = [await stage.client.calls(item.session) for item in await batch.items(limit=4)]
        return all(its and its[0].result for its in calls)

    await until(first_four_have_paid)
    stage.worker.kill()
    stage.go()
    await stage.worker.start()

    assert [result.text for result in await batch.results()] == [f"paid {one}" for one in inputs]
    assert sorted(stage.notes("paid")) == sorted(inputs)


async def test_each_firing_is_one_reply_or_one_skip_even_if_a_worker_is_killed(stage, world):
    client = stage.client
    await client.schedule(world.session, "echo", "tick", every=1)
    schedule = client.temporal.get_schedule_handle(world.session)

    async def firings():
        return (await schedule.describe()).info.num_actions

    await until(client.sessions)
    stage.worker.kill()
    before = await firings()

    async def has_fired_meanwhile():
        return await firings() >= before + 2

    await until(has_fired_meanwhile)
    await schedule.pause()
    await stage.worker.start()

    async def all_have_ended():
        ended = [one for one in await client.sessions() if one.finished_reason == "completed"]
        return len(ended) + (await client.get_schedule(world.session)).skipped == await firings()

    await until(all_have_ended)
    assert {len(await client.replies(one.id)) for one in await client.sessions()} == {1}
    assert len(await client.sessions()) < await firings()


@both_stores
async def test_a_dead_workers_permit_comes_back(stage):
    holder = await stage.client.start("limited", "go")
    await until(lambda: stage.notes("entered"))
    async with WorkerProcess(APP, stage.env) as peer:
        other = await stage.client.start("limited", "go")
        await until(lambda: stage.client.calls(other.session))
        assert stage.notes("entered") == [str(stage.worker.pid)]
        stage.worker.kill()
        await until(lambda: str(peer.pid) in stage.notes("entered"))
        stage.go()
        assert [(await one.result()).text for one in (holder, other)] == ["done", "done"]


async def test_a_session_waits_for_its_killed_host(stage, world):
    client = stage.client
    assert (await (await client.start("coder", "go", session=world.session)).result()).text == "a"
    async with WorkerProcess(APP, stage.env | {"HOST_NAME": "b"}, host="b"):
        stage.worker.kill()
        reply = await client.start("coder", "again", session=world.session)
        assert (await reply.wait()).awaits_host == "a"
        await stage.worker.start()
        assert (await reply.result()).text == "a"
