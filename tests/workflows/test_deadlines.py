"""confirm_timeout and external_timeout."""

import asyncio
import time
from datetime import timedelta

import pytest

from perdure import InputRefused
from perdure.testing import call
from tests.support.common import agent, events_of, recorder, results_of, until

SOON, NEVER = timedelta(milliseconds=200), timedelta(days=30)


async def test_an_unanswered_call_is_denied_or_fails_and_a_late_answer_is_refused(world):
    pay = recorder(concurrency_safe=True)
    outside = recorder("outside", external=True, concurrency_safe=True, external_timeout=SOON)
    patient = recorder("patient", concurrency_safe=True, confirm_timeout=NEVER)
    turn = [call("pay"), call("outside"), call("patient")]
    helper = agent(turn, "Done.", tools=[pay, outside, patient], confirm_timeout=SOON)
    async with world.serve(helper) as client:
        reply = await client.start("helper", "go", session=world.session)

        async def two_results():
            results = await results_of(client, world.session)
            return len(results) == 2 and results

        results = await until(two_results)
        with pytest.raises(InputRefused, match="not waiting"):
            await reply.confirm("call_1")
        await reply.confirm("call_3")
        await reply.result()
        audit = await client.calls(world.session)

    assert (results["call_1"].state, "confirm_timeout" in results["call_1"].text) == (
        "denied",
        True,
    )
    assert (results["call_2"].state, "external_timeout" in results["call_2"].text) == (
        "error",
        True,
    )
    assert [c.decisions[0].verdict for c in audit] == ["expired", "expired", "approved"]
    assert (pay.runs, len(patient.runs)) == ([], 1)


@pytest.mark.parametrize("in_time", [True, False])
async def test_with_no_worker_up_it_counts_when_the_answer_was_sent(world, in_time):
    pay = recorder(confirm_timeout=6)
    helper = agent(call("pay"), "Done.", tools=[pay])
    async with world.connect() as client:
        async with world.serve(helper):
            reply = await client.start("helper", "go", session=world.session)
            [waiting] = await until(lambda: client.pending(world.session))
        handle = client.temporal.get_workflow_handle(world.session)
        await asyncio.sleep(0 if in_time else waiting.deadline - time.time() + 0.01)
        await handle.signal("confirm", {"call_id": "call_1", "confirmed": True})
        assert (time.time() < waiting.deadline) == in_time
        await asyncio.sleep(waiting.deadline - time.time() + 0.2)
        async with world.serve(helper):
            types = [event.type for event in await events_of(reply)]

    assert (len(pay.runs), "INPUT_REFUSED" in types) == (in_time, not in_time)


async def test_a_deadline_is_carried_into_the_next_run(world, monkeypatch):
    monkeypatch.setattr("perdure.workflows.loop._STEPS_PER_SECOND_OF_TIMEOUT", 0.4)
    async with world.serve(
        agent(call("pay"), "Done.", tools=[recorder(confirm_timeout=1)])
    ) as client:
        reply = await client.start("helper", "go", session=world.session)
        await reply.result()
        history = await client.temporal.get_workflow_handle(world.session).fetch_history()

        assert (await results_of(client, world.session))["call_1"].state == "denied"
    assert history.events[0].workflow_execution_started_event_attributes.continued_execution_run_id
