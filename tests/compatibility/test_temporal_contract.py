"""A plain Temporal client can send and read all that a release's docs/temporal.md promised."""

import asyncio
from functools import partial
from uuid import uuid4

import pytest
from pydantic import BaseModel
from temporalio.client import WorkflowFailureError

from perdure import Agent, tool
from perdure.testing import ScriptedModel, call
from tests.support.common import until

# Each payload also gets the `reply_id` of its reply.
INPUT = {"agent": "answers", "input": "Go.", "metadata": {}}
SESSION = {"owner": "al", "labels": {"tenant": "acme"}, "title": "A refund"}
ANSWER = {"call_id": "call_1", "by": "ops", "answer_id": "first"}
APPROVAL = {"confirmed": True, "input": {}, "remember": False, "rules": [], "reason": "Due."}
# For each signal: an agent that waits for it, its whole payload, and the fields that it requires.
SIGNALS = {
    "confirm": (
        "asks",
        ANSWER | APPROVAL | {"rerun": 0, "roles": ["approver"]},
        {"call_id", "confirmed"},
    ),
    "external_result": (
        "delegates",
        ANSWER | {"output": "Ok.", "state": "error", "metadata": {}},
        {"call_id", "output"},
    ),
    "message": ("asks", INPUT | {"id": "first", "on_busy": "steer"}, {"input"}),
}


class Total(BaseModel):
    cents: int


@tool(concurrency_safe=True, confirm_timeout=3600)
def pay() -> str:
    return "paid"


@tool(concurrency_safe=True, external=True, external_timeout=3600)
def sign() -> str:
    """Someone else does this."""


def _agent(name, turn, **options):
    return Agent(name, model=ScriptedModel(turn), **options)


AGENTS = [
    _agent("answers", call("final_answer", cents=5), output_type=Total),
    _agent("asks", [call("pay"), call("pay")], tools=[pay]),
    _agent("delegates", [call("sign"), call("sign")], tools=[sign]),
]


@pytest.fixture
async def client(world):
    async with world.serve(*AGENTS) as client:
        yield client


async def test_a_start_takes_every_field_and_requires_only_the_agent(client):
    assert await required_fields(partial(_starts, client), INPUT | SESSION) == {"agent"}


@pytest.mark.parametrize("signal", SIGNALS)
async def test_a_signal_takes_every_field_and_requires_no_new_one(client, signal):
    agent, payload, required = SIGNALS[signal]
    assert await required_fields(partial(_takes_signal, client, agent, signal), payload) == required


async def test_a_result_has_its_fields(client):
    run = await _start(client, uuid4().hex, INPUT)
    result = await run.result()
    assert result.keys() >= {"reply_id", "session_id", "finished_reason", "text", "truncated"}
    assert result["usage"].keys() >= {"input_tokens", "output_tokens", "cached_tokens"}
    assert result["output"] == {"cents": 5}
    assert await _has_attributes(run, ("answers", "completed"))


@pytest.mark.parametrize(
    ("agent", "wait"), [("asks", "waiting_for_approval"), ("delegates", "waiting_for_result")]
)
async def test_a_parked_reply_says_what_it_waits_for_and_can_be_interrupted(client, agent, wait):
    _, run = await _park(client, agent, uuid4().hex)
    await until(lambda: _has_attributes(run, (agent, wait)))
    status = await run.query("status")
    assert status.keys() >= {"reply_id", "status", "cur_iter", "pending", "refusals"}
    fields = {"id", "name", "input", "truncated", "state", "outcome_unknown", "rerun", "deadline"}
    assert status["pending"][0].keys() >= fields

    await run.signal("interrupt")
    assert (await run.result())["finished_reason"] == "interrupted"


async def required_fields(is_taken, payload):
    """Send the payload to real replies: once whole, and once without each of its fields."""

    async def is_taken_without(field):
        reply_id = uuid4().hex
        whole = payload | {"reply_id": reply_id}
        return await is_taken(reply_id, {key: whole[key] for key in whole if key != field})

    fields = [*payload, "reply_id"]
    is_valid, *are_optional = await asyncio.gather(*map(is_taken_without, [None, *fields]))
    assert is_valid, "The whole payload was refused."
    return {
        field for field, is_optional in zip(fields, are_optional, strict=True) if not is_optional
    }


async def _starts(client, session, payload):
    try:
        await (await _start(client, session, payload)).result()
    except WorkflowFailureError:
        return False
    return True


async def _takes_signal(client, agent, signal, reply_id, payload):
    """Signals are judged in order, so one that is sure to be refused marks the end."""
    reply, handle = await _park(client, agent, reply_id)
    await handle.signal(signal, payload)
    await handle.signal("confirm", {"call_id": "absent", "confirmed": True, "answer_id": "last"})
    async for event in reply.events():
        if event.type == "INPUT_REFUSED":
            return event.answer_id == "last"
    raise AssertionError(f"The reply ended on the signal {signal}, though a call still waited.")


async def _has_attributes(run, expected):
    found = (await run.describe()).search_attributes
    return (*found["PerdureAgent"], *found["PerdureStatus"]) == expected


async def _park(client, agent, reply_id):
    reply = await client.start(agent, "Go.", session=reply_id, reply_id=reply_id)
    await reply.wait()
    return reply, client.temporal.get_workflow_handle(reply_id)


def _start(client, session, payload):
    return client.temporal.start_workflow(
        "Reply", payload, id=session, task_queue=client.task_queue
    )
