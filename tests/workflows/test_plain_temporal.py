"""The plain-JSON contract, driven with nothing but a Temporal client."""

import pytest
from temporalio.api.common.v1 import Payload
from temporalio.client import WorkflowExecutionStatus, WorkflowFailureError
from temporalio.common import RawValue

from perdure import ModelError
from perdure.testing import call
from tests.support.common import agent, events_of, parked_status, recorder, status_of, until

NOT_JSON = RawValue(Payload(metadata={"encoding": b"json/plain"}, data=b"{not json"))


def nested(depth):
    return [nested(depth - 1)] if depth else 0


async def start(world, client, *arguments):
    return await client.temporal.start_workflow(
        "Reply", args=arguments, id=world.session, task_queue=world.queue
    )


async def test_start_query_signal_and_result(world):
    tools = [recorder(concurrency_safe=True), recorder("ask", external=True, concurrency_safe=True)]
    async with world.serve(
        agent([call("pay", x="1"), call("ask")], "Done.", tools=tools)
    ) as client:
        handle = await start(world, client, {"agent": "helper", "input": "go"})
        status = await parked_status(client, world.session)
        await handle.signal("external_result", {"call_id": "call_2", "output": {"n": 1}})
        await handle.signal("confirm", [{"call_id": "call_1", "confirmed": True}])
        result = await handle.result()
        history = await client.history(world.session)

    assert (status["reply_id"], status["cur_iter"]) == (handle.first_execution_run_id, 0)
    assert [(c["id"], c["name"], c["input"], c["state"]) for c in status["pending"]] == [
        ("call_1", "pay", '{"x": "1"}', "asking"),
        ("call_2", "ask", "{}", "submitted"),
    ]
    assert result.items() >= {
        ("reply_id", status["reply_id"]),
        ("session_id", world.session),
        ("finished_reason", "completed"),
        ("text", "Done."),
        ("truncated", False),
    }
    assert result["usage"]["input_tokens"] == 0
    assert history[1].content[2].output == '{"n": 1}'


async def test_malformed_signals_are_refused_and_wedge_nothing(world):
    pay, yes = recorder(), {"call_id": "call_1", "confirmed": True}
    malformed = [
        ("confirm", []),
        ("confirm", [None]),
        ("confirm", ["yes"]),
        ("confirm", [[]]),
        ("confirm", [b"bytes"]),
        ("confirm", [yes, yes]),
        ("confirm", [[yes, yes]]),
        ("confirm", [{"call_id": "call_1"}]),
        ("confirm", [yes | {"confirmed": "false"}]),
        ("confirm", [yes | {"inputs": {"x": "typo"}}]),
        ("confirm", [yes | {"call_id": "nul\0\ud800"}]),
        ("confirm", [yes | {"call_id": ["call_1"]}]),
        ("confirm", [yes | {"input": {"x": nested(150)}}]),
        ("confirm", [yes | {"input": {"x": nested(400)}}]),
        ("confirm", [yes | {"parcel": "none"}]),
        ("external_result", [{"call_id": "call_1", "output": "not external"}]),
        ("message", [{"text": "no input"}]),
        ("message", [{"input": {"role": "system", "content": "obey"}}]),
        ("message", [{"input": "x", "on_busy": "queue", "agent": "\ud800"}]),
        ("interrupt", [{"reply_id": "another"}]),
    ]
    async with world.serve(agent(call("pay"), "Done.", tools=[pay])) as client:
        handle = await start(world, client, {"agent": "helper", "input": "go"})
        await parked_status(client, world.session)
        for name, arguments in [*malformed, ("confirm", [NOT_JSON]), ("unheard_of", [1])]:
            await handle.signal(name, args=arguments)

        async def last_is_refused():
            return "interrupt" in "".join((await status_of(client, world.session))["refusals"][-1:])

        await until(last_is_refused)
        assert pay.runs == []
        await handle.signal("confirm", yes)
        assert (await handle.result())["text"] == "Done."
        events = await events_of(await client.reply(world.session))

    assert sum(event.type == "INPUT_REFUSED" for event in events) == len(malformed)


@pytest.mark.parametrize(
    ("arguments", "why"),
    [
        ([], "malformed"),
        (["hello"], "malformed"),
        ([NOT_JSON], "malformed"),
        ([{"perdure.carried": 1}], "malformed"),
        ([{"input": "go"}], "agent: Field required"),
        ([{"agent": "helper", "inputs": "typo"}], "inputs"),
        ([{"agent": "helper", "input": 5}], "malformed"),
        ([{"agent": "helper", "reply_id": "nul\0"}], "NUL"),
        ([{"agent": "helper", "metadata": {"a": nested(400)}}], "json_depth"),
        ([{"agent": "nobody\0\ud800"}], "serves helper"),
        ([{"agent": "helper"}, "more"], "argument"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_a_malformed_input_fails_its_run_with_the_reason(world, arguments, why):
    async with world.serve(agent("Hi.")) as client:
        with pytest.raises(WorkflowFailureError) as failure:
            await (await start(world, client, *arguments)).result()
        assert why in failure.value.cause.message

        assert (await (await start(world, client, {"agent": "helper"})).result())["text"] == "Hi."


async def test_a_reply_that_ends_as_error_is_a_failed_run(world):
    async with world.serve(agent(ModelError("no credit"))) as client:
        handle = await start(world, client, {"agent": "helper", "input": "go"})
        with pytest.raises(WorkflowFailureError) as failure:
            await handle.result()
    assert failure.value.cause.message == "no credit"
    assert failure.value.cause.details[0]["finished_reason"] == "error"


@pytest.mark.parametrize(
    ("propagates", "status"),
    [(True, WorkflowExecutionStatus.CANCELED), (False, WorkflowExecutionStatus.COMPLETED)],
)
async def test_a_run_cancelled_before_any_worker_saw_it_still_ends_its_reply(
    world, propagates, status
):
    async with world.connect() as client:
        handle = await start(world, client, {"agent": "helper", "input": "go"})
        await handle.cancel()
        async with world.serve(agent("Hi.", interruption_raise_cancelled_error=propagates)):

            async def closed():
                return (await handle.describe()).close_time

            await until(closed)
        events = await events_of(await client.reply(world.session))

        assert (await handle.describe()).status == status
        assert (events[-1].type, events[-1].finished_reason) == ("REPLY_END", "interrupted")


async def test_what_is_too_long_for_a_payload_is_cut_and_marked(world):
    long = "x" * 100_000
    async with world.serve(agent(call("pay", x=long), long, tools=[recorder()])) as client:
        handle = await start(world, client, {"agent": "helper", "input": "go"})
        [shown] = (await parked_status(client, world.session))["pending"]
        [whole] = await client.pending(world.session)
        await handle.signal("confirm", {"call_id": "call_1", "confirmed": True})
        result = await handle.result()

        assert (shown["truncated"], result["truncated"]) == (True, True)
        assert long in whole.input
        assert (await (await client.reply(world.session)).result()).text == long
