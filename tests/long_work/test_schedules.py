"""Schedules, on Temporal's own."""

import asyncio
from datetime import UTC, datetime, timedelta
from itertools import islice
from zoneinfo import ZoneInfo

import pytest
from cronsim import CronSim
from temporalio.client import (
    Schedule,
    ScheduleActionStartWorkflow,
    ScheduleBackfill,
    ScheduleOverlapPolicy,
    ScheduleSpec,
)

from perdure import InputRefused, NotFound, SyncClient, UnknownAgent
from perdure.testing import call
from perdure.timing import read_timing
from tests.support.common import agent, both_stores, recorder, until

NEVER_SOON = "0 0 29 2 *"


def echo(request):
    return f"re {request.messages[-1].text}"


@pytest.fixture
async def client(world):
    async with world.serve(
        agent(echo), agent(call("pay"), echo, name="payer", tools=[recorder()])
    ) as client:
        yield client
        for one in await client.schedules():
            await client.unschedule(one.id)


async def fire(client, id, start, end=None):
    """Have Temporal take the firings of a time that has passed, and wait until they are over."""
    handle = client.temporal.get_schedule_handle(id)
    before = (await handle.describe()).info.num_actions
    allow = ScheduleOverlapPolicy.ALLOW_ALL
    await handle.backfill(ScheduleBackfill(start - timedelta(seconds=1), end or start, allow))

    async def taken():
        info = (await handle.describe()).info
        return info.recent_actions[before:]

    outcomes = []
    for action in await until(taken):
        run = client.temporal.get_workflow_handle(action.action.workflow_id)
        outcomes += await asyncio.gather(run.result(), return_exceptions=True)
    return outcomes


@both_stores
async def test_each_firing_is_one_reply_in_a_new_session(world, client):
    options = {"every": timedelta(seconds=1), "owner": "ana", "labels": {"job": "tick"}}
    made = await client.schedule(world.session, "helper", "tick", **options)
    assert made.next_at and made.when == "every second"

    async def has_fired_twice():
        return len(await client.sessions(status="ended", owner="ana", labels={"job": "tick"})) >= 2

    await until(has_fired_twice)
    [listed] = await client.schedules(labels={"job": "tick"}, owner="ana")
    assert await client.schedules(labels={"job": "TICK"}) == []
    await (await client.reply(listed.last_session)).result()
    assert [m.text for m in await client.history(listed.last_session)] == ["tick", "re tick"]
    await client.unschedule(world.session)
    assert await client.schedules() == []
    with pytest.raises(NotFound, match="no schedule"):
        await client.unschedule(world.session)


async def test_firings_queue_on_a_busy_session_and_a_repeated_one_starts_nothing(world, client):
    reply = await client.start("payer", "pay", session=world.session)
    await reply.wait()
    await client.schedule(world.queue, "helper", "news?", cron=NEVER_SOON, session=world.session)
    days = [datetime(year, 2, 29, tzinfo=UTC) for year in (2020, 2020, 2024)]
    first, again, second = [(await fire(client, world.queue, day))[0] for day in days]
    assert first == again != second
    await reply.confirm("call_1")
    await (await client.reply(world.session, second["reply_id"])).result()
    history = await client.history(world.session)
    assert [m.text for m in history[2:]] == ["news?", "re news?"] * 2
    assert len({m.id for m in history}) == len(history)


async def test_the_same_id_updates_it_and_keeps_a_pause(world, client):
    await client.schedule(world.session, "helper", "old", cron="@yearly", owner="ana")
    await client.temporal.get_schedule_handle(world.session).pause()
    await client.schedule(world.session, "helper", "new", cron=NEVER_SOON)
    [listed] = await client.schedules()
    assert (listed.cron, listed.owner, listed.is_paused) == (NEVER_SOON, "ana", True)
    [fired] = await fire(client, world.session, datetime(2024, 2, 29, tzinfo=UTC))
    assert (await (await client.reply(fired["session"])).result()).text == "re new"
    with pytest.raises(InputRefused, match="does not belong to 'bo'"):
        await client.schedule(world.session, "helper", "mine", every=60, owner="bo")


async def test_at_fires_once_however_often_it_is_given(world, client):
    at = datetime.now(UTC) + timedelta(seconds=0.5)
    await client.schedule(world.session, "helper", "ring", at=at)

    async def has_fired():
        return (await client.get_schedule(world.session)).last_session

    await (await client.reply(await until(has_fired))).result()
    await asyncio.sleep(1)
    assert (await client.schedule(world.session, "helper", "ring", at=at)).next_at is None
    assert len(await client.sessions()) == 1


async def test_temporal_fires_when_cron_would(world, client):
    lines = [
        "30 6 * * mon-fri",
        "0 9 13 * 5",
        "*/20 4,16 1-7 * *",
        "0 12 * jan,jul 7",
        "5 4 */2 * 1",
    ]
    for number, line in enumerate(lines):
        id, zone = f"{world.session}-{number}", ZoneInfo("Asia/Kathmandu")
        await client.schedule(id, "helper", "x", cron=line, timezone=zone.key)
        coming = (await client.temporal.get_schedule_handle(id).describe()).info.next_action_times
        assert coming[1:] == list(islice(CronSim(line, coming[0].astimezone(zone)), 9)), line


async def test_a_nightly_job_runs_once_on_the_night_when_clocks_go_back(world, client):
    await client.schedule(
        world.session, "helper", "x", cron="30 2 26 10 *", timezone="Europe/Berlin"
    )
    night = datetime(2025, 10, 26, tzinfo=UTC)
    outcomes = await fire(client, world.session, night, night + timedelta(hours=3))
    assert len(await client.sessions()) == 1, outcomes


async def test_a_firing_does_not_enter_a_session_that_has_become_anothers(world, client):
    mine = {"session": world.session, "labels": {"tenant": "a"}}
    await client.schedule(world.queue, "helper", "secret", cron=NEVER_SOON, **mine)
    await client.delete(world.session)
    await client.ensure_session(world.session, labels={"tenant": "b"})
    await fire(client, world.queue, datetime(2024, 2, 29, tzinfo=UTC))
    assert "lost labels" in (await client.get_schedule(world.queue)).last_error
    assert await client.history(world.session) == []


async def test_what_is_refused_leaves_nothing(world, client):
    action = ScheduleActionStartWorkflow("Payroll", id="payroll", task_queue="theirs")
    theirs = await client.temporal.create_schedule(world.queue, Schedule(action, ScheduleSpec()))
    await client.ensure_session(world.session, owner="ana")
    good = {"id": "s", "agent": "helper", "input": "x", "every": 60}
    for change, cause in [
        ({"id": world.queue}, "not this store's"),
        ({"id": "x" * 201}, "201 bytes"),
        ({"input": None}, "no input"),
        ({"every": None, "at": datetime(2020, 1, 1)}, "has passed"),
        ({"session": world.session, "owner": "bo"}, "does not belong"),
    ]:
        with pytest.raises(InputRefused, match=cause):
            await client.schedule(**good | change)
    with pytest.raises(UnknownAgent, match="nobody"):
        await client.schedule(**good | {"agent": "nobody"})
    with pytest.raises(InputRefused, match="not this store's"):
        await client.unschedule(world.queue)
    assert await client.schedules() == [] and await theirs.describe()


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({}, "exactly one"),
        ({"cron": "@daily", "every": 5}, "exactly one"),
        ({"cron": "61 * * * *"}, "'61 . . . .': bad minute"),
        ({"cron": "0 0 * *"}, "five fields"),
        ({"cron": "0 0 0 * * *"}, "five fields"),
        ({"cron": "0 0 30 2 *"}, "bad day-of-month"),
        ({"cron": "0 0 L * *"}, "no L"),
        ({"cron": "0 0 * * 1#2"}, "no #"),
        ({"cron": "9" * 5000 + " * * * *"}, "cron is"),
        ({"cron": 5}, "cron is 5"),
        ({"cron": "@daily", "timezone": "europe/berlin"}, "'europe/berlin'.*'Europe/Berlin'"),
        ({"cron": "@daily", "timezone": "../../etc/passwd"}, "no IANA zone"),
        ({"cron": "@daily", "timezone": ""}, "no IANA zone"),
        ({"every": 0.5}, "every is 0.5"),
        ({"every": float("nan")}, "every is nan"),
        ({"every": "1h"}, "every is '1h'"),
        ({"at": "noon"}, "at is 'noon'"),
    ],
)
def test_bad_timings_are_named(given, cause):
    with pytest.raises(InputRefused, match=cause):
        read_timing(**dict.fromkeys(["cron", "every", "at", "timezone"]) | given)


def test_a_time_without_a_zone_is_in_the_given_one():
    timing = read_timing(None, None, datetime(2031, 7, 1, 9), "America/New_York")
    assert timing.at == datetime(2031, 7, 1, 13, tzinfo=UTC)


async def test_the_sync_client_has_schedules_and_batches(world, client):
    def work():
        with SyncClient.connect(world.address, store=world.store, task_queue=world.queue) as sync:
            sync.schedule(world.session, "helper", "x", cron=NEVER_SOON)
            assert [one.id for one in sync.schedules()] == [world.session]
            sync.unschedule(world.session)
            batch = sync.get_batch(sync.batch("helper", ["a", "b"]).id)
            assert [result.text for result in batch.results()] == ["re a", "re b"]
            assert (batch.progress().completed, batch.retry_failed()) == (2, 0)

    await asyncio.to_thread(work)
