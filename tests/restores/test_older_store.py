"""The store goes back in time while Temporal does not, and nobody runs any command."""

from datetime import UTC, datetime, timedelta
from unittest.mock import AsyncMock

import pytest
from temporalio.client import WorkflowExecutionAsyncIterator
from temporalio.service import RPCError, RPCStatusCode

from perdure import PerdureError
from perdure.client import recovery
from perdure.plumbing.keys import create_key
from perdure.runtime.liveness import continuity_guard
from tests.restores.office import Office, approve, back_up_store, doubts, park
from tests.support.common import both_executions, both_stores, parked_status, until


async def is_paused(client):
    return [pause.tool for pause in await client.pauses()] == ["@once-or-quota"]


@both_stores
@both_executions
async def test_a_worker_that_starts_on_an_older_store_pays_nothing_twice(world, execution, request):
    office, name = Office(execution), lambda word: f"{world.session}-{word}"
    async with world.serve(office.agent) as client:
        await park(client, name("untouched"), "refund U")
        await park(client, name("approved"), "refund A, pay B, refund C")
        await park(client, name("delegated"), "clerk refund S")
        await park(client, name("slow"), "refund L, linger M")
        await client.start("helper", "pay Q", session=name("delegated"), on_busy="queue")
        await client.schedule(name("daily"), "helper", "pay own", every=10**9)
        await parked_status(client, name("untouched"))
        batch = await office.start_batch(client)
        restore = await back_up_store(world.store, request)

        office.gates["batch"].set()
        for word in ("approved", "delegated", "slow"):
            await approve(client, name(word))
        await client.temporal.get_schedule_handle(name("daily")).trigger()
        await (await client.start("helper", "wire W", session=name("new"))).result()
        await batch.wait()
        await until(lambda: {"B", "Q", "M"} <= {*office.paid} and office.firings)
        await until(lambda: client.pending(name("approved")))
        await client.unschedule(name("daily"))
    paid = [*office.paid]
    await restore()

    async with world.connect() as client:
        plan = await recovery.plan(client)
        assert plan.trouble == "older_store"
        assert not await client.pauses(), "a plan changes nothing"
        # A reader finds this run closed, and takes the reply for one that was terminated.
        closed = [one.session for one in await (await client.get_batch("invoices")).items()][2]
        await (await client.reply(closed)).wait()

    async with world.serve(office.agent) as client:
        assert await is_paused(client)
        found = await doubts(client)
        unsettled = {one.session for one in await client.unsettled()}
        assert {name(word) for word in ("approved", "delegated", "slow", "new")} < unsettled
        for call in ('refund {"invoice": "A"}', 'refund {"invoice": "S"}'):
            assert call in found
        if execution == "activities":  # steps that share an activity leave only their names
            assert len(found) == len(paid) - 2
            assert 'pay {"invoice": "item5"}' in found
        assert closed in unsettled
        assert [one.session for one in await client.pending()] == [name("untouched")]
        with pytest.raises(PerdureError, match="The store has lost"):
            await (await client.reply(name("approved"))).result()
        progress = await (await client.get_batch("invoices")).wait()
        assert (progress.completed, progress.failed) == (2, 4)

        again = await client.start("helper", "wire W", session=name("again"))
        assert (await again.wait()).is_paused
        await again.interrupt()
        await approve(client, name("untouched"))
        await (await client.reply(name("untouched"))).result()
        plan = await recovery.plan(client)
        assert [(one.action, one.id) for one in plan.repairs] == [("rebuild", name("daily"))]
    assert office.paid == [*paid, "U"]


@both_stores
async def test_a_worker_that_stays_up_through_a_restore_notices_before_the_next_effect(
    world, request
):
    office, name = Office(), lambda word: f"{world.session}-{word}"
    async with world.serve(office.agent) as client:
        await client.start("helper", "look first, linger M", session=name("slow"))
        await until(lambda: "first" in office.reached)
        restore = await back_up_store(world.store, request)
        office.gates["first"].set()
        await until(lambda: "M" in office.paid)
        await (await client.start("helper", "wire W", session=name("first"))).result()
        await restore()

        again = await client.start("helper", "wire W", session=name("again"))
        assert (await again.wait()).is_paused
        assert await doubts(client) == ['linger {"invoice": "M"}', 'wire {"invoice": "W"}']
        office.gates["M"].set()
        await again.interrupt()
        await (await client.start("helper", "pay P")).result()

        other = await client.start("helper", "wire X", session=name("other"))
        assert (await other.wait()).is_paused
        await client.unpause(tool="@once-or-quota")
        await other.result()
    assert office.paid == ["M", "W", "P", "X"]


@both_stores
async def test_a_store_that_is_swapped_for_a_whole_copy_loses_nothing(world, request):
    office = Office()
    async with world.serve(office.agent) as client:
        await park(client, world.session, "wire W, refund A")
    restore = await back_up_store(world.store, request)
    await restore()
    async with world.serve(office.agent) as client:
        await approve(client, world.session)
        await (await client.reply(world.session)).result()
        assert (await client.pauses(), await doubts(client), office.paid) == ([], [], ["W", "A"])


async def test_what_was_paid_and_then_erased_is_not_paid_again_after_a_restore(world, request):
    office, hers = Office(), {"owner": "alice"}
    async with world.serve(office.agent) as client:
        await (await client.start("helper", "refund A", session=world.session, **hers)).wait()
        await client.start("helper", "pay Q", session=world.session, on_busy="queue")
        erased = await client.batch("helper", ["look in", "pay E"], concurrency=1, **hers)
        inputs = ["look in", "pay D", "look on", "pay L"]
        running = await client.batch("helper", inputs, concurrency=1)
        parked = await client.batch("helper", ["look in, refund R", "pay P"], concurrency=1)
        soon = datetime.now(UTC) + timedelta(seconds=2)
        await client.schedule(world.session, "helper", "look in, pay S", at=soon, **hers)
        restore = await back_up_store(world.store, request)

        office.gates["in"].set()
        await approve(client, world.session)
        await erased.wait()
        await until(lambda: {"Q", "S"} <= {*office.paid} and "on" in office.reached)
        await until(lambda: parked.items(status="completed"))
        for batch in (running, parked):
            await client.delete((await batch.items())[1].session)
        await client.erase(**hers)
    await restore()

    async with world.connect() as client:
        await recovery.recover(client)
    office.gates["on"].set()
    async with world.serve(office.agent) as client:
        for batch in (erased, running, parked):
            await (await client.get_batch(batch.id)).wait()

        async def is_quiet():
            info, replies = await client.get_schedule(world.session), await client.replies()
            return (info.skipped or info.last_at) and all(one.finished_reason for one in replies)

        await until(is_quiet)
    assert sorted(office.paid) == [*"ADELPQS"]


@both_executions
@pytest.mark.parametrize("noticer", ["worker", "recover"])
@pytest.mark.parametrize("lost", ["the whole reply", "its approval and its end"])
async def test_a_restore_that_loses_only_work_after_the_last_beat_is_noticed(
    world, execution, noticer, lost, request, monkeypatch
):
    """A worker that is killed just after a payment never tells the witness of it."""
    office = Office(execution)
    async with world.serve(office.agent) as client:
        await (await client.start("helper", "pay A")).result()
        if lost != "the whole reply":
            await park(client, world.session, "refund R, wire W")
    restore = await back_up_store(world.store, request)
    with monkeypatch.context() as patch:
        patch.setattr(continuity_guard.ContinuityGuard, "_count_beat", AsyncMock())
        async with world.serve(office.agent) as client:
            if lost == "the whole reply":
                await client.start("helper", "wire W", session=world.session)
            else:
                await approve(client, world.session)
            await client.temporal.get_workflow_handle(world.session).result()

            async def is_listed_as_closed():
                query = f"WorkflowId = '{world.session}' AND ExecutionStatus = 'Completed'"
                return (await client.temporal.count_workflows(query)).count

            await until(is_listed_as_closed)
            assert (await recovery.plan(client)).trouble is None
    await restore()

    if noticer == "recover":
        async with world.connect() as client:
            assert (await recovery.recover(client)).trouble == "older_store"
            assert not (await recovery.plan(client)).is_needed
    async with world.serve(office.agent) as client:
        assert await is_paused(client)
        assert any(one.startswith("wire") for one in await doubts(client))
        await client.unpause(tool="@once-or-quota")
    async with world.serve(office.agent) as client:
        assert await client.pauses() == []
    assert office.twice == []


async def test_a_session_that_is_erased_just_after_it_paid_is_no_sign_of_a_restore(
    world, monkeypatch
):
    monkeypatch.setattr(continuity_guard, "_AFTER_EFFECTS", 600)
    office = Office()
    async with world.serve(office.agent) as client:
        await (await client.start("helper", "pay A, pay B", owner="alice")).result()
        await client.erase(owner="alice")  # which rewrites the file, as a restore does
        await (await client.start("helper", "pay C")).result()
        assert await client.pauses() == []


@pytest.mark.parametrize("oddity", ["no list", "another store's key", "an id that is used again"])
async def test_what_only_looks_like_lost_work_neither_stops_nor_pauses_a_worker(
    world, oddity, monkeypatch, tmp_path
):
    async def is_listed(client):
        return (await client.temporal.count_workflows(f"WorkflowId = '{world.session}'")).count

    office, ids = Office(), {"session": world.session, "reply_id": "first"}
    async with world.serve(office.agent) as client:
        await (await client.start("helper", "pay A")).result()
        if oddity == "an id that is used again":  # a cluster takes a while to delete a history
            await (await client.start("helper", "pay B, pay C", **ids)).result()
            await client.temporal.get_workflow_handle(world.session).result()
            service = type(client.temporal.workflow_service)
            monkeypatch.setattr(service, "delete_workflow_execution", AsyncMock())
            await client.delete(world.session)
            await (await client.start("helper", "refund D", **ids)).wait()
    if oddity == "no list":
        refusal = RPCError("no lists", RPCStatusCode.PERMISSION_DENIED, b"")
        listing = AsyncMock(side_effect=refusal)
        monkeypatch.setattr(WorkflowExecutionAsyncIterator, "fetch_next_page", listing)
    if oddity == "another store's key":
        with monkeypatch.context() as patch:
            patch.setenv("PERDURE_KEYS", create_key())
            async with world.connect(store=f"sqlite:///{tmp_path}/other.db") as other:
                await other.start("helper", "pay X", session=world.session)
                await other.temporal.get_workflow_handle(world.session).terminate()
                await until(lambda: is_listed(other))

    async with world.serve(office.agent) as client:
        assert await client.pauses() == []
        await (await client.start("helper", "wire W")).result()
    assert office.paid[-1] == "W"
