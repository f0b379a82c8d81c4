"""What a rewind keeps: whole to read, small to store, and erased with its session."""

from random import Random

import pytest
from sqlalchemy import select

from perdure import Msg, Worker
from perdure.store import schema
from perdure.testing import ScriptedModel, call
from tests.support.common import agent, both_stores, recorder
from tests.support.gate import Gate


async def stored(client):
    """All that the store holds, as text."""

    def read(tx):
        tables = schema.metadata.sorted_tables
        return "\n".join(str(tuple(row)) for table in tables for row in tx.execute(select(table)))

    return await client._store.bulk.read(read)


async def say(client, session, text):
    await (await client.start("helper", Msg(id=text[:20], content=text), session=session)).result()


def echo(request):
    return f"re {request.messages[-1].text[:20]}"


@both_stores
async def test_erasing_a_session_erases_what_its_rewinds_kept(world):
    session = world.session
    async with world.serve(agent(echo)) as client:
        for text in ("needle-1", "needle-2", "needle-3"):
            await say(client, session, text)
        await (await client.regenerate(session)).result()
        await client.rewind(session, before="needle-2")
        assert len(await client.sessions()) == 3

        await client.delete(session)

        assert await client.sessions() == []
        assert "needle" not in await stored(client)


@both_stores
async def test_a_press_of_regenerate_costs_the_same_however_long_the_session_is(world):
    turns = [Msg(role=role, content="word " * 40) for role in ("user", "assistant") * 300]
    async with world.serve(agent(echo)) as client:
        growth = []
        for session, history in {"short": turns[:2], "long": turns}.items():
            session = f"{world.session}-{session}"
            await client.import_history(
                session, [one.but(id=str(n)) for n, one in enumerate(history)]
            )
            await say(client, session, "last")
            before = len(await stored(client))
            await (await client.regenerate(session)).result()
            growth.append(len(await stored(client)) - before)
    assert growth[1] < 1.2 * growth[0] < 12_000


@both_stores
@pytest.mark.parametrize("seed", range(4))
async def test_every_session_reads_as_if_each_rewind_had_made_a_copy(world, seed):
    random, expected, erased_with = Random(seed), {world.session: []}, {}

    async def read(session):
        return [message.dump() for message in await client.history(session)]

    async with world.serve(agent(model=ScriptedModel(echo, context_size=1500))) as client:
        for step in range(30):
            session = world.session if random.random() < 0.6 else random.choice(list(expected))
            asked = [message["id"] for message in expected[session] if message["role"] == "user"]
            act = random.choice(["say", "say", "rewind", "rewind", "fork", "show", "erase"])
            if act == "say" or not asked:
                await say(client, session, f"{step} " + "word " * random.choice([1, 500]))
                now = await read(session)
                assert now[:-2] == expected[session]
                expected[session] = now
                erased_with.pop(session, None)
            elif act in ("rewind", "fork"):
                before, context = random.choice(asked), await client.context(session)
                whole = expected[session]
                start = whole[: [message["id"] for message in whole].index(before)]
                new = (await getattr(client, act)(session, before=before)).id
                expected |= {new: whole, session: start} if act == "rewind" else {new: start}
                if act == "rewind":
                    assert await client.context(new) == context
                    erased_with[new] = session
                    erased_with.pop(session, None)
            elif act == "show":
                await client.update_session(session, hidden=False)
                erased_with.pop(session, None)
            elif session != world.session:
                await client.delete(session)
                expected = {
                    k: v for k, v in expected.items() if session not in (k, erased_with.get(k))
                }

            assert {info.id: await read(info.id) for info in await client.sessions()} == expected
        for session, messages in expected.items():
            latest = await client.latest_messages(session, blocks=3)
            assert [one.id for one in latest] == [message["id"] for message in messages[-3:]]


@both_stores
async def test_the_task_of_a_sub_agent_that_never_opened_is_erased_too(world):
    clerk = agent(name="clerk", tools=[recorder()])
    helper = agent(call("clerk", task="needle"), tools=[clerk.as_tool()])
    gate = Gate(lambda result: "child" in result)
    async with world.connect() as client, Worker(client, [helper], grace=0, interceptors=[gate]):
        reply = await client.start("helper", "Go.", session=world.session)
        await gate.reached.wait()
        await reply.interrupt()
        await reply.result()
        gate.release.set()
        assert "needle" in await stored(client)

        await client.delete(world.session)

        assert "needle" not in await stored(client)
