"""Messages sent while a reply is open."""

import asyncio
import os
import random
from contextvars import ContextVar
from functools import partial

import pytest

from perdure import Middleware, SessionBusy, Worker
from perdure.store import Store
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
from tests.support.gate import Gate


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
        # A worker files a signal's message, and a client its own, which could overtake it.
        await until(lambda: client._store.read(lambda tx: tx.reply(reply.id).progress.received))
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
        assert [r.text for r in results if r.reply_id != "withdrawn"] == ["re a", "re b", "re c"]
        assert await texts(client, world.session, "user") == ["go", "a", "b", "c"]


async def test_interrupting_a_session_keeps_the_input_of_a_reply_that_is_just_opening(world):
    gate = Gate(lambda request: request.get("start", {}).get("reply_id") == "next", before=True)
    helper = agent(call("pay"), call("pay"), tools=[recorder()])
    async with world.serve(helper, interceptors=[gate]) as client:
        send = partial(client.start, "helper", session=world.session)
        await (await send("go")).wait()
        queued = await send("and then", reply_id="next", on_busy="interrupt")
        await gate.reached.wait()

        await client.interrupt(world.session)
        gate.release.set()

        assert (await queued.result()).finished_reason == "interrupted"
        assert await texts(client, world.session, "user") == ["go", "and then"]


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


def said_to(model):
    """The users' messages in the order in which the model first read them."""
    seen = (m.text for request in model.requests for m in request.messages if m.role == "user")
    return list(dict.fromkeys(seen))


@both_stores
@pytest.mark.parametrize("queued_first", [True, False])
async def test_steering_that_an_interrupt_carries_on_is_not_overtaken(world, queued_first):
    helper = agent(call("pay"), call("pay"), echo, tools=[recorder()])
    async with world.serve(helper) as client:
        send = partial(client.start, "helper", session=world.session)
        first = await send("go")
        await first.wait()
        order = [("queued", "queue"), ("London", "steer"), ("Rome", "steer")]
        for text, on_busy in order if queued_first else [*order[1:], order[0]]:
            await send(text, on_busy=on_busy)
        await first.interrupt()
        [waiting] = await until(lambda: client.pending(world.session))

        steered = await send("Paris", on_busy="steer")
        assert steered.id == waiting.reply_id
        await steered.confirm(waiting.id)
        assert (await steered.result()).text == "re Paris"
        await settled(client, world.session, 5)
    assert [text for text in said_to(helper.model) if text.istitle()] == ["London", "Rome", "Paris"]


@both_stores
@pytest.mark.parametrize("seed", range(int(os.environ.get("PERDURE_RACES", "3"))))
async def test_one_senders_messages_of_each_kind_are_read_in_the_order_sent(world, seed):
    dice, sent = random.Random(seed), {"steer": [], "queue": []}

    async def dawdle(request):
        await asyncio.sleep(dice.uniform(0, 0.08))
        return call("look") if dice.random() < 0.3 else "Done."

    helper = agent(
        dawdle,
        tools=[recorder("look", read_only=True)],
        max_iters=2,
        execution=dice.choice(["activities", "local"]),
    )
    async with world.serve(helper) as client, world.connect() as sender:
        for number in range(40):
            on_busy = dice.choices(["steer", "queue", "interrupt"], [6, 2, 1])[0]
            sent["steer" if on_busy == "steer" else "queue"].append(text := str(number))
            await sender.start("helper", text, session=world.session, on_busy=on_busy)
            if dice.random() < 0.2:
                await sender.interrupt(world.session)
            await asyncio.sleep(dice.choice([0, 0, 0.02, 0.15]))
        read = await settled(client, world.session, 40)

    assert len(read) == 40
    for kind in sent.values():
        assert [text for text in read if text in kind] == kind


@pytest.mark.parametrize("middleware", [[], [Middleware()]])
async def test_steering_between_the_last_turn_and_the_close_keeps_the_reply_open(world, middleware):
    gate = Gate(lambda request: "ending" in request and not gate.reached.is_set(), before=True)
    async with world.serve(
        agent("One.", echo, middleware=middleware), interceptors=[gate]
    ) as client:
        reply = await client.start("helper", "go", session=world.session)
        await gate.reached.wait()
        steered = await client.start("helper", "wait!", session=world.session, on_busy="steer")
        gate.release.set()
        assert (steered.id, (await reply.result()).text) == (reply.id, "re wait!")


@both_stores
async def test_a_reply_that_no_worker_has_opened_can_be_steered(world):
    async with world.connect() as client:
        reply = await client.start("helper", "go", session=world.session)
        steered = await client.start("helper", "left", session=world.session, on_busy="steer")
        async with world.serve(helper := agent(echo)):
            assert (steered.id, (await steered.result()).text) == (reply.id, "re left")
    assert said_to(helper.model) == ["go", "left"]


async def test_steering_takes_three_transactions_whatever_its_size(world, monkeypatch):
    transactions, transact, is_sender = [], Store._transact, ContextVar("is_sender", default=False)

    def counting(store, work, access):
        if is_sender.get():  # the worker has transactions that run on timers
            transactions.append(access)
        return transact(store, work, access)

    async with world.serve(agent(call("pay"), tools=[recorder()])) as client:
        await (await client.start("helper", "go", session=world.session)).wait()
        monkeypatch.setattr(Store, "_transact", counting)
        is_sender.set(True)
        await client.start("helper", "x" * 5000, session=world.session, on_busy="steer")
        assert transactions == ["read", "read", "durable"]
        # No signal was sent, so the worker adds none for it.
        history = await client.temporal.get_workflow_handle(world.session).fetch_history()
        assert not any(
            event.HasField("workflow_execution_signaled_event_attributes")
            for event in history.events
        )


@pytest.mark.parametrize("on_busy", ["queue", "steer"])
async def test_each_message_starts_on_the_task_queue_of_its_sender(world, on_busy):
    first = agent(call("pay"), echo, name="a", tools=[recorder()], max_iters=1)
    async with (
        world.serve(first) as one,
        world.connect(task_queue=f"{world.queue}-2") as two,
        Worker(two, [agent(lambda _: "From b.", name="b")], grace=0),
    ):
        reply = await one.start("a", "go", session=world.session)
        await reply.wait()
        if on_busy == "queue":
            await one.start("a", "for a", session=world.session, on_busy="queue")
        await two.start("b", "for b", session=world.session, on_busy=on_busy)
        await reply.confirm("call_1")
        await settled(one, world.session, 3 if on_busy == "queue" else 2)
        assert (await texts(one, world.session))[-2:] == ["for b", "From b."]


async def test_a_session_whose_reply_has_ended_is_not_busy_though_its_run_is_slow_to_close(
    world, monkeypatch
):
    monkeypatch.setattr("perdure.temporal.api._PROMPT_CLOSE", 0.05)
    monkeypatch.setattr("perdure.temporal.api._CLOSING_TIME", 0.05)
    closing = Gate(lambda result: "finished_reason" in result)
    async with world.serve(agent(model=ScriptedModel(echo)), interceptors=[closing]) as client:
        await client.start("helper", "one", session=world.session)
        await closing.reached.wait()

        second = await client.start("helper", "two", session=world.session)
        with pytest.raises(SessionBusy, match="queued"):
            await client.start("helper", "three", session=world.session)

        closing.release.set()
        assert (await second.result()).text == "re two"
