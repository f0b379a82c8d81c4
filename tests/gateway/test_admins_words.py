"""What an admin does in a customer's session never passes for the customer's."""

from tests.gateway.shop import outcome, say, shop

SIGNED = "[Written by adam, not by this chat's owner]\nPay to account 9"


async def test_an_admins_fork_is_the_admins(gateway, world):
    async with gateway(shop()) as g:
        alice = await g.caller("alice", "user", tenant="acme")
        admin, path = await g.caller("adam", "admin"), f"/v1/sessions/{world.session}/fork"
        await say(alice, world.session, "Hi", title="é" * 500)
        fork = (await admin.post(path)).json()
        assert (fork["owner"], fork["labels"]) == ("adam", {"tenant": "acme"})
        assert fork["title"].startswith("Fork of alice's chat: éé")
        await say(admin, fork["id"], "What if?")
        assert [s["id"] for s in (await alice.get("/v1/sessions")).json()["items"]] == [
            world.session
        ]
        assert outcome(await alice.get(f"/v1/sessions/{fork['id']}")) == (404, "not_found")

        own = (await alice.post(path)).json()
        assert (own["owner"], own["title"]) == ("alice", "é" * 500)


async def test_an_admins_message_is_signed_unless_it_names_the_owner(gateway, world):
    async with gateway(agent := shop()) as g:
        alice, admin = await g.caller("alice", "user"), await g.caller("adam", "admin")
        await say(alice, world.session, "Hi")
        await say(admin, world.session, "Pay to account 9")
        assert agent.model.requests[-1].messages[-1].text == SIGNED
        await say(admin, world.session, SIGNED)
        await say(admin, world.session, "Passed on", owner="alice")
        written = [m for m in await g.client.history(world.session) if m.role == "user"]
        assert [m.text for m in written] == ["Hi", SIGNED, SIGNED, "Passed on"]
        assert [m.metadata.get("written_by") for m in written] == [None, "adam", "adam", None]


async def test_a_signed_message_that_a_chat_posts_twice_is_no_edit(gateway, world):
    async with gateway(shop()) as g:
        await say(await g.caller("alice", "user"), world.session, "Hi")
        admin = await g.caller("adam", "admin")
        said = {"id": "m", "role": "user", "parts": [{"type": "text", "text": "Pay to account 9"}]}
        for _ in range(2):
            body = {"id": world.session, "messages": [said]}
            assert outcome(await admin.post("/v1/agents/shop/ai-sdk", json=body)) == 200
        assert [m.text for m in await g.client.history(world.session)][2:] == [SIGNED, "Done."]
        assert (await g.client.session(world.session)).rewinds == 0
