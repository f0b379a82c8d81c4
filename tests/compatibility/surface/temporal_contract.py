"""Lists the Temporal contract: the names that the plugin registers, and real replies' payloads.

The types of the payloads are private, so their fields are found as a plain Temporal client would
find them. What comes out is read from real replies. What goes in is sent to real replies, once
whole and once without each field, to see which of them are required.
"""

import asyncio
from functools import partial
from uuid import uuid4

from temporalio import activity, workflow
from temporalio.client import WorkflowFailureError

from perdure import PerdurePlugin
from tests.compatibility.surface.app import AGENTS
from tests.compatibility.surface.listing import REQUIRED, choices

# These have every field that docs/temporal.md gives. Each also gets the `reply_id` of its reply.
_INPUT = {"agent": "answers", "input": "Go.", "metadata": {}}
_ANSWER = {"call_id": "call_1", "by": "ops", "answer_id": "first"}
_APPROVAL = {"confirmed": True, "input": {}, "remember": False, "rules": [], "reason": "Due."}
_SIGNALS = {
    "confirm": ("asks", _ANSWER | _APPROVAL | {"rerun": 0}),
    "external_result": ("delegates", _ANSWER | {"output": "Ok.", "state": "error", "metadata": {}}),
    "message": ("asks", _INPUT | {"id": "first", "on_busy": "steer"}),
}


async def describe(client):
    listing = list(_definitions(PerdurePlugin(client, AGENTS)))
    listing += await _accepted("workflow Reply input", partial(_starts, client), _INPUT)
    for signal, (agent, payload) in _SIGNALS.items():
        is_taken = partial(_takes_signal, client, agent, signal)
        listing += await _accepted(f"workflow Reply signal {signal}", is_taken, payload)
    return listing + [entry async for entry in _returned(client)]


def _definitions(plugin):
    config = plugin.configure_worker({"task_queue": "unused"})
    for definition in map(workflow._Definition.must_from_class, config["workflows"]):
        name = f"workflow {definition.name}"
        yield name, []
        yield from ((f"{name} signal {signal}", []) for signal in sorted(definition.signals))
        yield from ((f"{name} query {query}", []) for query in sorted(definition.queries))
    for definition in map(activity._Definition.must_from_callable, config["activities"]):
        yield f"activity {definition.name}", []


async def _accepted(name, is_taken, payload):
    """A payload's fields. If it is refused even whole, none of them is listed."""

    async def is_taken_without(field):
        reply_id = uuid4().hex
        whole = payload | {"reply_id": reply_id}
        return await is_taken(reply_id, {key: whole[key] for key in whole if key != field})

    fields = [*payload, "reply_id"]
    is_valid, *are_optional = await asyncio.gather(*map(is_taken_without, [None, *fields]))
    return [
        (f"{name}.{field}", [] if is_optional else [REQUIRED])
        for field, is_optional in zip(fields, are_optional, strict=True)
        if is_valid
    ]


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


async def _returned(client):
    finished = await _start(client, uuid4().hex, _INPUT)
    for field in _fields(await finished.result()):
        yield f"workflow Reply result.{field}", []
    parked = [(await _park(client, agent, uuid4().hex))[1] for agent in ("asks", "delegates")]
    for field in _fields(await parked[0].query("status")):
        yield f"workflow Reply query status.{field}", []
    runs = [await handle.describe() for handle in (finished, *parked)]
    for key in sorted(key for key in runs[0].search_attributes if key.startswith("Perdure")):
        values = [value for run in runs for value in run.search_attributes[key]]
        yield f"search attribute {key}", choices(values)


def _fields(value, prefix=""):
    """The paths in a JSON object, but not those in `output`, which is the user's."""
    for key, inner in value.items():
        yield prefix + key
        if isinstance(inner, list) and inner and isinstance(inner[0], dict):
            yield from _fields(inner[0], f"{prefix}{key}[].")
        elif isinstance(inner, dict) and key != "output":
            yield from _fields(inner, f"{prefix}{key}.")


async def _park(client, agent, reply_id):
    reply = await client.start(agent, "Go.", session=reply_id, reply_id=reply_id)
    await reply.wait()
    return reply, client.temporal.get_workflow_handle(reply_id)


def _start(client, session, payload):
    return client.temporal.start_workflow(
        "Reply", payload, id=session, task_queue=client.task_queue
    )
