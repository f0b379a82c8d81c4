"""Many inputs to one agent."""

import asyncio

import pytest
from pydantic import BaseModel
from sqlalchemy import select, text, update

from perdure import (
    InputRefused,
    Later,
    LimitExceeded,
    Limits,
    ModelError,
    NotFound,
    UnknownAgent,
    Usage,
    sleep_tool,
    tool,
)
from perdure.activities.jobs import dispatch_batch
from perdure.models import Prices, StopChunk
from perdure.store.jobs import batches
from perdure.store.jobs.batch_items import due_work
from perdure.store.schema import batch_items, blobs
from perdure.temporal.api import batch_workflow_id
from perdure.testing import ScriptedModel, call
from tests.long_work.test_rate_limits import Gauge
from tests.store.test_growth import rows_visited
from tests.support.common import agent, both_stores, recorder, until


def asked(request):
    return request.messages[0].text


def when(batch, **counts):
    async def has_them():
        progress = await batch.progress()
        return all(getattr(progress, name) == count for name, count in counts.items())

    return until(has_them)


def workflow_of(client, batch):
    return client.temporal.get_workflow_handle(batch_workflow_id(batch.id, client._store.id))


@both_stores
async def test_results_come_in_order_within_the_concurrency_and_only_once(world):
    gauge = Gauge(3)

    async def answer(request):
        await gauge.enter()
        return [f"re {asked(request)}", Usage(input_tokens=1_000_000)]

    model = ScriptedModel(answer, prices=Prices(input=2, output=0))
    inputs = [str(number) for number in range(10)]
    options = {"id": "b", "concurrency": 3, "owner": "ana", "labels": {"job": "x"}}
    async with world.serve(agent(model=model), max_concurrent=5) as client:
        async with world.connect() as sender:
            await asyncio.gather(*(sender.batch("helper", iter(inputs), **options) for _ in "ab"))
        batch = await client.get_batch("b")
        assert [one.text for one in await batch.results()] == [f"re {text}" for text in inputs]
        progress = await batch.progress()
        assert (progress.completed, progress.cost, progress.is_done) == (10, 20, True)
        with pytest.raises(InputRefused, match="other items") as refusal:
            await client.batch("helper", ["other"], id="b")
        assert refusal.value.code == "id_taken"
        assert len(await client.sessions(owner="ana", labels={"job": "x"})) == 10
        assert [one.progress for one in await client.batches(owner="ana")] == [progress]
        assert await client.batches(labels={"job": "y"}) == []
        assert (await workflow_of(client, batch).result())["completed"] == 10
        with pytest.raises(InputRefused, match="does not belong"):
            await client.batch("helper", inputs, id="b", owner="bo")
    assert (gauge.peak, gauge.calls) == (3, 10)


async def test_items_go_through_the_queue_so_that_any_worker_can_take_them(world):
    async def began_eagerly(session):
        started = (await client.temporal.get_workflow_handle(session).fetch_history()).events[0]
        return started.workflow_execution_started_event_attributes.eager_execution_accepted

    async with world.serve(agent(model=ScriptedModel(lambda _: "Done."))) as client:
        batch = await client.batch("helper", ["a", "b"])
        await batch.wait()
        assert [await began_eagerly(item.session) for item in await batch.items()] == [False] * 2
        reply = await client.start("helper", "c")
        await reply.result()
        assert await began_eagerly(reply.session)


@both_stores
async def test_items_that_wait_for_a_person_or_sleep_do_not_hold_up_the_rest(world):
    waits = {"pay": call("pay"), "nap": call("sleep", seconds=9999)}
    helper = agent(lambda r: waits.get(asked(r), "ok"), "late", tools=[recorder(), sleep_tool()])
    async with world.serve(helper) as client:
        batch = await client.batch("helper", ["pay", "nap", "a", "b"], concurrency=1)
        await when(batch, completed=2, parked=2)
        payer, sleeper = await batch.items(status="parked")
        assert (payer.waits_for, sleeper.waits_for) == ({"approver": 1}, {})
        [listed] = await client.batches()
        assert str(listed.progress) == "2 of 4 completed, 2 parked; 1 call waits for approver"
        await (await client.reply(payer.session)).confirm("call_1")
        await client.start("helper", "up", session=sleeper.session, on_busy="steer")
        assert [one.text for one in await batch.results()] == ["late", "late", "ok", "ok"]


@both_stores
async def test_a_retry_resumes_what_failed_and_repeats_no_effect(world):
    pay, is_down = recorder(permission="allow"), True

    def finish(request):
        return ModelError("the provider is down") if is_down and asked(request) == "b" else "paid"

    helper = agent(lambda r: call("pay", x=asked(r)), finish, tools=[pay])
    async with world.serve(helper) as client:
        batch = await client.batch("helper", list("abc"))
        reasons = [one.finished_reason for one in await batch.results()]
        assert reasons == ["completed", "error", "completed"]
        [failed] = await batch.items(status="failed")
        assert failed.index == 1 and "provider is down" in failed.result.error
        await workflow_of(client, batch).result()
        is_down = False
        assert await batch.retry_failed() == 1
        assert [one.text for one in await batch.results()] == ["paid"] * 3
        assert [m.text for m in await client.history(failed.session) if m.role == "user"] == ["b"]
    assert sorted(pay.runs) == ["a", "b", "c"]


@both_stores
async def test_an_answer_that_is_not_whole_has_failed_and_a_retry_asks_for_it_again(world):
    pay = recorder(permission="allow")
    flawed = {"cut off": ["The total is $1", StopChunk("length")], "empty": ""}
    flawed["refused"] = ["No.", StopChunk("refusal")]

    def answer(request):
        last = request.messages[-1]
        is_told = "answer again" in last.text and asked(request) in last.text
        return "The total is $125." if is_told else flawed[asked(request)]

    helper = agent(lambda r: call("pay", x=asked(r)), answer, tools=[pay])
    async with world.serve(helper) as client:
        batch = await client.batch("helper", list(flawed))
        assert str(await batch.wait()) == "0 of 3 completed, 3 failed"
        items = await batch.items(status="failed")
        assert [one.result.stop_reason for one in items] == ["length", "empty", "refusal"]
        assert all(one.title in one.failure for one in items)
        assert await batch.retry_failed() == 3
        assert [one.text for one in await batch.results()] == ["The total is $125."] * 3
        assert [(one.status, one.failure) for one in await batch.items()] == [
            ("completed", None)
        ] * 3
    assert sorted(pay.runs) == sorted(flawed)


def slow_bank():
    """A payment that goes through, and whose answer never comes."""
    paid = []

    @tool(permission="allow", timeout=0.5)
    async def pay(x: str) -> str:
        paid.append(x)
        await asyncio.Event().wait()

    return pay, paid


@both_stores
async def test_an_item_that_would_pay_again_after_a_timeout_parks_and_says_so(world):
    pay, paid = slow_bank()
    helper = agent(call("pay", x="first"), call("pay", x="again"), "done", tools=[pay])
    async with world.serve(helper) as client:
        batch = await client.batch("helper", ["a"])
        await when(batch, parked=1)
        [item], progress = await batch.items(), await batch.progress()
        assert item.needs == progress.needs == "1 call waits for approver, 1 call may have happened"
        await (await client.reply(item.session)).deny("call_2", happened=True)
        assert str(await batch.wait()) == "1 of 1 completed"
    assert paid == ["first"]


@both_stores
async def test_a_retry_does_not_pay_again_unasked_after_a_payment_in_doubt(world):
    (pay, paid), is_down = slow_bank(), True

    def go_on(request):
        return ModelError("the provider is down") if is_down else call("pay", x="again")

    async with world.serve(agent(call("pay", x="first"), go_on, tools=[pay])) as client:
        batch = await client.batch("helper", ["a"])
        assert str(await batch.wait()) == "0 of 1 completed, 1 failed; 1 call may have happened"
        is_down = False
        await batch.retry_failed()
        await when(batch, parked=1, waits_for={"approver": 1}, in_doubt=1)
    assert paid == ["first"]


@both_stores
async def test_counting_waits_costs_no_more_for_a_large_batch(world):
    rows = 20_000

    def add_completed_items(tx):
        numbers = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < :rows)"
        insert = "INSERT INTO perdure_batch_items (batch_id, position, session_id, state, attempt)"
        values = "SELECT 'b', i, 's' || i, 'completed', 0 FROM n"
        tx.execute(text(f"{numbers} {insert} {values}"), {"rows": rows})
        if tx.connection.dialect.name == "postgresql":  # as autovacuum would
            tx.execute(text("ANALYZE"))

    helper = agent(call("pay", x="first"), call("pay", x="again"), tools=[slow_bank()[0]])
    async with world.serve(helper) as client:
        await when(await client.batch("helper", ["a"], id="b"), parked=1)
        store = client._store.bulk
        await store.write(add_completed_items)
        assert await store.read(batches.waits, "b") == {"waits_for": {"approver": 1}, "in_doubt": 1}
        assert await store.write(rows_visited, lambda tx: batches.waits(tx, "b")) < rows / 20


@both_stores
async def test_cancel_stops_what_runs_starts_no_more_and_can_be_retried(world):
    may_answer = asyncio.Event()

    async def answer(request):
        await may_answer.wait()
        return f"re {asked(request)}"

    async with world.serve(helper := agent(answer)) as client:
        batch = await client.batch("helper", list("abcde"), concurrency=2)
        await until(lambda: len(helper.model.requests) == 2)
        await batch.cancel()
        assert [one.finished_reason for one in await batch.results()] == ["interrupted"] * 5
        assert len(helper.model.requests) == 2 and (await batch.progress()).failed == 5
        may_answer.set()
        assert await batch.retry_failed() == 5
        assert [one.text for one in await batch.results()] == [f"re {c}" for c in "abcde"]


async def test_terminated_runs_leave_no_batch_stuck(world):
    async with world.serve(agent(call("pay"), "ok", tools=[recorder()])) as client:
        batch = await client.batch("helper", ["a"])
        await when(batch, parked=1)
        [item] = await batch.items()
        await client.temporal.get_workflow_handle(item.session).terminate()
        await workflow_of(client, batch).terminate()
        long_ago = update(batch_items).values(checked_at=0)
        await client._store.write(lambda tx: tx.execute(long_ago).rowcount)
        assert [one.finished_reason for one in await batch.results()] == ["interrupted"]

        assert (await (await client.resume(item.session)).result()).text == "ok"
        assert (await batch.progress()).completed == 1
        await client.delete(item.session)
        assert "deleted" in (await batch.results())[0].text


async def test_outputs_are_typed_and_an_empty_batch_is_done(world):
    class Verdict(BaseModel):
        urgent: bool

    judge = agent(call("final_answer", urgent=True), output_type=Verdict)
    async with world.serve(judge), world.connect() as client:
        [result] = await (await client.batch(judge, ["x"])).results()
        assert result.output == Verdict(urgent=True)
        assert await (await client.batch(judge, [])).results() == []


async def test_what_is_refused_starts_nothing(world):
    async with world.serve(agent("ok"), limits=Limits(batch_items=3)) as client:
        for inputs, options, error, cause in [
            ("abc", {}, InputRefused, "inputs is a str"),
            (["a", None], {}, InputRefused, r"inputs\[1\]: There is no input"),
            (["a", "b", 5], {}, InputRefused, r"inputs\[2\]: The input is malformed"),
            (iter(str, None), {}, LimitExceeded, "batch_items=3"),
            (["a"], {"concurrency": 0}, InputRefused, "concurrency is 0"),
            (["a"], {"id": ""}, InputRefused, "batch id"),
        ]:
            with pytest.raises(error, match=cause):
                await client.batch("helper", inputs, **options)
        with pytest.raises(UnknownAgent):
            await client.batch("nobody", ["a"])
        with pytest.raises(NotFound, match="no batch 'b'"):
            await client.get_batch("b")
        assert await client.batches() == await client.sessions() == []


async def test_an_item_that_polls_keeps_its_place_and_an_ended_batch_can_be_deleted(world):
    @tool(read_only=True)
    def poll():
        raise Later(600)

    async with world.serve(agent(call("poll"), tools=[poll])) as client:
        batch = await client.batch("helper", ["a", "b", "secret"], concurrency=2)
        await when(batch, parked=2)
        assert not (await client._store.read(due_work, await batch.info(), False)).can_start
        with pytest.raises(InputRefused, match="have not ended"):
            await batch.delete()
        await batch.cancel()
        await batch.wait()
        await batch.delete()
        assert await client.batches() == [] and len(await client.sessions()) == 2
        assert await client._store.read(lambda tx: tx.execute(select(blobs)).all()) == []


async def test_a_batch_continues_as_new_and_still_runs_each_item_once(world, monkeypatch):
    monkeypatch.setattr(dispatch_batch, "_ROUND_SECONDS", 0)
    seen, may_answer = [], asyncio.Event()

    async def answer(request):
        seen.append(asked(request))
        await may_answer.wait()
        return asked(request)

    async def has_continued():
        history = await workflow_of(client, batch).fetch_history()
        started = history.events[0].workflow_execution_started_event_attributes
        return started.continued_execution_run_id

    async with world.serve(agent(answer)) as client:
        batch = await client.batch("helper", ["a", "b", "c"], concurrency=1)
        await until(lambda: seen)  # a worker starts the batch's workflow
        await until(has_continued)
        may_answer.set()
        assert [result.text for result in await batch.results()] == seen == ["a", "b", "c"]
