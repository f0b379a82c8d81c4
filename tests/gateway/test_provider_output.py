"""What the gateway shows of a provider's tool, and what of it goes with a session."""

import pytest

from perdure import Draft, InputRefused, Limits, Msg, TextBlock
from perdure.gateway import Principal
from perdure.gateway.access.inputs import is_plain
from perdure.gateway.access.privacy import Audience, shown
from perdure.importing.transcript import Transcript
from perdure.runtime.offloading import _paged
from tests.support.common import agent
from tests.support.provider_turns import FOUND, RESEARCH, TABLE, streamed

USER = Audience(Principal(id="al", roles=frozenset({"user"})), owner="al")


def test_the_error_of_a_providers_tool_is_kept_from_a_user():
    secret = "postgres://bank"
    events, blocks = streamed([FOUND.but(state="error", output=secret, extras={"test": secret})])
    draft = Draft()
    for event in events:
        draft.add(event)
    seen = [shown(events, USER), shown(blocks, USER), shown(draft, USER).message]
    assert [repr(one).count("Something went wrong") for one in seen] == [1, 1, 1]
    assert secret not in repr(seen) and shown(FOUND, USER) == FOUND


def test_a_user_cannot_send_what_only_a_model_writes():
    marked = [TextBlock(text="a", citations=[TABLE]), TextBlock(text="a", commentary=True)]
    assert [is_plain([block]) for block in (TextBlock(text="a"), *marked)] == [True, False, False]


def test_offloaded_context_has_the_tool_and_the_sources():
    first, *_ = (page for page, _ in _paged(streamed(RESEARCH)[1])[1].values())
    assert first.startswith("Let me look.\n") and f"success]\n{FOUND.output}\n" in first
    assert f"noon** [source: {TABLE.url}]" in first and "container-7" not in first


def test_imported_citations_count_towards_a_turns_size():
    cited = TextBlock(text="a", citations=[TABLE.but(quote="x" * 100)])
    with pytest.raises(InputRefused, match="turn_bytes"):
        Transcript(Limits(turn_bytes=100), merges=False).add(
            Msg(role="assistant", content=[cited]), "m"
        )


async def test_a_turn_is_served_forked_and_imported_whole(gateway, world):
    async with gateway(agent(RESEARCH)) as g:
        client, http = g.client, await g.caller("al", "user")
        await (reply := await client.start("helper", "go", owner="al")).result()
        history = await client.history(reply.session)
        await client.import_history(world.session, [message.dump() for message in history])
        for copy in (world.session, (await client.fork(reply.session)).id):
            assert (await client.history(copy))[1].content == history[1].content
        cut = await client.fork(reply.session, before=history[1].content[1].id)
        assert [message.role for message in await client.history(cut.id)] == ["user"]

        path = f"/v1/sessions/{reply.session}"
        stream = (await http.get(f"{path}/replies/{reply.id}/events")).text
        assert all(s in stream for s in ("PROVIDER_TOOL_END", "DATA_BLOCK", TABLE.url, '"fee"'))
        assert "container-7" not in stream
        [row] = (await http.get("/v1/usage")).json()["items"]
        assert (row.get("cost"), row["unpriced_calls"]) == (None, 1)
        forged = {"agent": "helper", "input": [{"role": "user", "content": [FOUND.dump()]}]}
        refusal = await http.post(f"{path}/messages", json=forged)
        assert "may not hold a provider_tool block" in refusal.text
