"""An imported session goes on like any other."""

import json

import pytest

from perdure import Agent, InputRefused, NotFound
from perdure.testing import call
from tests.importing.exports import ANTHROPIC, EXPORTS, OPENAI, PDF, PNG, user
from tests.models.servers import APIS, FakeProvider
from tests.support.common import agent, both_stores, recorder


@pytest.mark.parametrize("api", APIS)
async def test_every_provider_takes_every_format(world, api):
    with FakeProvider(lambda request: "Yes.") as server:
        helper = Agent("helper", model=server.model(api), tools=[recorder()])
        async with world.serve(helper) as client:
            for format, messages in EXPORTS.items():
                session = f"{world.session}-{format}"
                await client.import_history(session, messages, format=format)
                reply = await client.start("helper", "Sure?", session=session)
                assert (await reply.result()).text == "Yes."

    assert len(server.requests) == len(EXPORTS)
    for request in server.requests:
        paid = [(made.input, request.results[made.id]) for made in request.calls]
        assert paid == [({"x": "1"}, "paid 1"), ({"x": "2"}, "paid 2")]
        assert request.texts("assistant") == ["On it.", "Both are paid."]
        assert all(data in json.dumps(request.body) for data in (PNG, PDF))


@both_stores
async def test_regenerate_asks_before_it_repeats_an_imported_call(world):
    pay, session = recorder(permission="allow"), world.session
    async with world.serve(
        agent(call("pay", x="3"), call("pay", x="2"), "Done.", tools=[pay])
    ) as client:
        info = await client.import_history(
            session, ANTHROPIC, format="anthropic", agent="helper", owner="ann", title="Bills"
        )
        assert (info.reply_id, info.status, info.owner, pay.runs) == ("", "ended", "ann", [])
        with pytest.raises(NotFound, match="no reply yet"):
            await client.reply(session)

        reply = await client.regenerate(session)
        [other] = (await reply.wait()).pending
        assert (json.loads(other.input), other.is_held, pay.runs) == ({"x": "3"}, True, [])
        await reply.confirm(other.id)
        [waiting] = (await reply.wait()).pending
        assert (json.loads(waiting.input), pay.runs) == ({"x": "2"}, ["3"])
        assert "An earlier call of pay has taken effect" in waiting.reason
        await reply.deny(waiting.id)
        await reply.result()

        history = await client.history(session)
        for copy, messages in [("objects", history), ("json", [m.dump() for m in history])]:
            await client.import_history(copy, messages)
            assert await client.history(copy) == history


@both_stores
async def test_odd_text_is_kept_and_a_refusal_changes_nothing(world):
    async with world.connect() as client:
        with pytest.raises(InputRefused, match=r"messages\[1\] has the call 'pay a'"):
            await client.import_history("s", OPENAI[:3], format="openai", owner="ann")
        assert await client.sessions() == []

        odd = "\0\ud800"
        await client.import_history("s", [user(odd, name=odd, id=odd)], format="openai")
        with pytest.raises(InputRefused) as caught:
            await client.import_history("s", OPENAI, format="openai")
        assert caught.value.code == "session_exists"
        assert [(m.text, m.name) for m in await client.history("s")] == [(odd, odd)]
