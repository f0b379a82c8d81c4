"""Messages sent while a reply is open."""

import asyncio

import pytest

from perdure import SessionBusy
from perdure.testing import ScriptedModel, call
from tests.support.common import (
    agent,
    both_stores,
    events_of,
    parked_status,
    recorder,
    status_of,
    until,
)


def echo(request):
    return f"re {request.messages[-1].text}"


async def texts(client, session, role=None):
    return [m.text for m in await client.history(session) if role in (None, m.role)]


async def settled(client, session, count):
    """The user messages, once there are `count` of them and the last reply has ended."""

    async def has_all():
        asked = await texts(client, session, "user")
        [info] = [info for info in await client.sessions() if info.id == session]
        return asked if len(asked) >= count and info.status == "ended" else None

    return await until(has_all, timeout=150)


async def test_a_reply_does_not_end_with_a_steering_message_unread(world):
    thinking, release = asyncio.Event(), asyncio.Event()

    async def slow(request):
        thinking.set()
        await release.wait()
        return "First answer. "

    helper = agent(slow, echo)
    async with world.serve(helper) as client:
        reply = await client.start("helper", "go", session=world.session)
        await thinking.wait()
        steered = await client.start("helper", "in French", session=world.session, on_busy="steer")
        release.set()

        assert (steered.id, (await reply.result()).text) == (reply.id, "re in French")
        assert [m.role for m in helper.model.requests[1].messages] == ["user", "assistant", "user"]
        assert await texts(client, world.session, "assistant") == ["First answer. re in French"]
        assert [e.messages[0].text for e in await events_of(reply) if e.type == "USER_MESSAGE"] == [
            "in French"
        ]


async def test_to_a_parked_reply_it_waits_for_the_answers_and_an_id_stops_duplicates(world):
    helper = agent(call("pay"), echo, tools=[recorder()])
    async with world.serve(helper) as client:
        reply = await client.start("helper", "go", session=world.session)
        await reply.wait()
        handle = client.temporal.get_workflow_handle(world.session)
        for _ in range(2):
            await handle.signal("message", {"input": "hurry", "id": "m1"})
        await client.start("helper", "x" * 5000, session=world.session, on_busy="steer")
        assert (await status_of(client, world.session))["status"] == "parked"
        await reply.confirm("call_1")
        await reply.result()

    [_, turn, *steering] = helper.model.requests[1].messages
    assert [block.type for block in turn.content] == ["tool_call", "tool_result"]
    assert [message.text for message in steering] == ["hurry", "x" * 5000]


async def test_a_message_that_the_reply_cannot_get_to_starts_the_next(world):
    async with world.serve(agent(call("pay"), echo, tools=[recorder()], max_iters=1)) as client:
        reply = await client.start("helper", "go", session=world.session)
        await reply.wait()
        await client.start("helper", "also this", session=world.session, on_busy="steer")
        await reply.confirm("call_1")

        assert (await reply.result()).finished_reason == "exceed_max_iters"
        await settled(client, world.session, 2)
        assert (await texts(client, world.session))[-1] == "re also this"


@both_stores
async def test_queued_messages_run_in_order_after_their_sender_has_gone(world):
    async with world.serve(agent(call("pay"), echo, tools=[recorder()])) as client:
        first = await client.start("helper", "go", session=world.session)
        await first.wait()
        async with world.connect() as sender:
            for id in ("a", "b", "a", "withdrawn", "c"):
                queued = await sender.start(
                    "helper", id, session=world.session, reply_id=id, on_busy="queue"
                )
                if id == "withdrawn":
                    await queued.interrupt()
        with pytest.raises(SessionBusy):
            await client.start("helper", "pushy", session=world.session)
        await first.confirm("call_1")

        ids = ("a", "b", "withdrawn", "c")
        results = [await (await client.reply(world.session, id)).result() for id in ids]
        assert [r.finished_reason for r in results].index("interrupted") == 2
        assert [r.text for r in results if r.id != "withdrawn"] == ["re a", "re b", "re c"]
        assert await texts(client, world.session, "user") == ["go", "a", "b", "c"]


async def test_the_queue_moves_on_after_a_reply_is_terminated(world):
    async with world.serve(agent(call("pay"), echo, tools=[recorder()])) as client:
        await (await client.start("helper", "go", session=world.session)).wait()
        queued = await client.start("helper", "next", session=world.session, on_busy="queue")
        await client.temporal.get_workflow_handle(world.session).terminate()
        assert (await queued.result()).text == "re next"


@pytest.mark.parametrize("plain", [False, True])
async def test_on_busy_interrupt_stops_this_reply_and_starts_the_next(world, plain):
    async with world.serve(agent(call("pay"), echo, tools=[recorder()])) as client:
        reply = await client.start("helper", "go", session=world.session)
        await parked_status(client, world.session)
        if plain:
            handle = client.temporal.get_workflow_handle(world.session)
            await handle.signal("message", {"input": "instead", "on_busy": "interrupt"})
        else:
            await client.start("helper", "instead", session=world.session, on_busy="interrupt")

        assert (await reply.result()).finished_reason == "interrupted"
        await settled(client, world.session, 2)
        assert (await (await client.reply(world.session)).result()).text == "re instead"


@both_stores
@pytest.mark.parametrize("modes", [["steer"], ["steer", "queue", "interrupt"]], ids="-".join)
async def test_of_50_racing_senders_none_is_lost_or_doubled(world, modes):
    helper = agent(model=ScriptedModel(echo, delay=0.005))
    async with world.serve(helper) as client, world.connect() as other:

        async def send(number):
            await asyncio.sleep(number % 10 * 0.03)
            sender, on_busy = (client, other)[number % 2], modes[number % len(modes)]
            return await sender.start("helper", str(number), session=world.session, on_busy=on_busy)

        for reply in await asyncio.gather(*map(send, range(50))):
            await reply.result()
        asked = await settled(client, world.session, 50)

    seen = [message.text for message in helper.model.requests[-1].messages]
    assert sorted(map(int, asked)) == list(range(50))
    assert "interrupt" in modes or set(asked) <= set(seen)


async def test_a_queued_message_that_can_never_open_does_not_block_those_behind_it(world):
    async with world.serve(agent(call("pay"), echo, tools=[recorder()])) as client:
        first = await client.start("helper", "go", session=world.session)
        await first.wait()
        queue = {"session": world.session, "on_busy": "queue"}
        await client.start("helper", "doomed", reply_id="taken", **queue)
        behind = await client.start("helper", "behind", **queue)
        await client.start("helper", "go", session=f"{world.session}-other", reply_id="taken")
        await first.confirm("call_1")
        assert (await behind.result()).text == "re behind"
