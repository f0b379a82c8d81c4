"""What the routes do for callers who may use them."""

import asyncio
import json
from datetime import date

from fastapi import FastAPI
from pydantic import BaseModel

from perdure import Agent
from perdure.gateway import Principal, create_app
from perdure.testing import ScriptedModel, call
from tests.gateway.conftest import frames_of, gateway_on, serving
from tests.gateway.shop import Refund, outcome, say, settled, shop
from tests.support.common import agent, both_stores, until


async def test_a_conversation(gateway, world):
    session = f"{world.session}%2Fa%20b%3F"
    path = f"/v1/sessions/{session}"
    async with gateway(shop()) as g:
        alice = await g.caller("alice", "user", tenant="acme")
        assert [a["name"] for a in (await alice.get("/v1/agents")).json()["items"]] == ["shop"]

        message = {"json": {"agent": "shop", "input": "Hi"}, "headers": {"Idempotency-Key": "1"}}
        twice = await asyncio.gather(*(alice.post(f"{path}/messages", **message) for _ in "12"))
        assert twice[0].json() == twice[1].json()
        assert (await settled(alice, twice[0].headers["location"]))["result"]["text"] == "Done."
        await say(alice, session, "Again")
        info = await g.client.session(f"{world.session}/a b?")
        assert (info.owner, info.labels) == ("alice", {"tenant": "acme"})

        first = (await alice.get(f"{path}/messages?limit=3")).json()
        rest = (await alice.get(f"{path}/messages?limit=3&offset={first['next']}")).json()
        history = first["items"] + rest["items"]
        assert (len(history), rest["next"]) == (4, None)
        assert (await alice.get(path)).json()["history"] == history

        fork = await alice.post(f"{path}/fork", json={"before": history[2]["id"]})
        assert (fork.status_code, fork.json()["owner"]) == (201, "alice")
        assert outcome(await alice.post(f"{path}/resume")) == (409, "nothing_to_resume")
        again = [await alice.post(f"{path}/regenerate", headers=message["headers"]) for _ in "12"]
        assert again[0].json() == again[1].json() != twice[0].json()
        await settled(alice, again[0].headers["location"])
        assert outcome(await alice.post(f"{path}/rewind", json={"before": history[1]["id"]})) == 200
        await settled(alice, (await alice.post(f"{path}/resume")).headers["location"])
        assert [m.text for m in await g.client.history(info.id)] == ["Hi", "Done."]

        assert outcome(await alice.delete(path)) == 204
        listed = [s["id"] for s in (await alice.get("/v1/sessions")).json()["items"]]
        assert listed == [fork.json()["id"]]
        assert (await g.client.session(info.id)).hidden


async def test_endings_are_results_and_any_text_is_json(gateway, world):
    class Due(BaseModel):
        day: date

    def answer(request):
        return call(request.tools[0].name, day="2030-01-02")

    typed = Agent("typed", model=ScriptedModel(answer), output_type=Due)
    async with gateway(typed, agent(name="mute"), agent("a\ud800\u2028b", name="odd")) as g:
        alice = await g.caller("alice", "user")
        typed, mute, odd = [
            (await say(alice, world.session + name, "Hi", agent=name))["result"]
            for name in ("typed", "mute", "odd")
        ]
        assert odd["text"] == (await (await g.client.reply(world.session + "odd")).result()).text
        chat = await alice.get(f"/v1/agents/typed/ai-sdk/{world.session}typed/stream")
    assert '"output":{"day":"2030-01-02"}' in chat.text
    assert typed["output"] == {"day": "2030-01-02"}
    assert mute["finished_reason"] == "error"


async def test_no_answer_gives_more_than_its_author_could_allow(gateway, world):
    refund, confirm = Refund(), f"/v1/sessions/{world.session}/calls/call_1/confirm"
    async with gateway(shop(refund)) as g:
        alice, admin = await g.caller("alice", "user"), await g.caller("adam", "admin")
        anna = await g.caller("anna", "approver")
        parked = await say(alice, world.session, "refund 500")
        assert [call["can_answer"] for call in parked["pending"]] == [False]

        async def edit(http, cents):
            return outcome(await http.post(confirm, json={"input": {"cents": cents}}))

        assert await edit(anna, "many") == await edit(admin, "many") == (422, "invalid_edit")
        assert await edit(anna, 5000) == await edit(admin, 10**6) == (403, "forbidden")
        approval = {"input": {"cents": 400}, "remember": True, "by": "someone else"}
        assert (await anna.post(confirm, json=approval)).json() == {"status": "accepted"}
        late = await admin.post(confirm)
        assert outcome(late) == (409, "already_answered") and "anna" in late.text
        await (await g.client.reply(world.session)).result()

        [large] = (await say(alice, world.session, "refund 5000"))["pending"]
        path = f"/v1/sessions/{world.session}/calls/{large['id']}"
        assert outcome(await anna.post(f"{path}/confirm")) == (403, "forbidden")
        assert outcome(await admin.post(f"{path}/confirm", json={"input": {"cents": 6000}})) == 200
        await (await g.client.reply(world.session)).result()
        audit = await g.client.calls(world.session)
    assert refund.paid == [400, 6000]
    assert [call.decisions[0].by for call in audit] == ["anna", "adam"]


async def test_what_an_owner_answers(gateway, world):
    async with gateway(shop()) as g:
        alice, anna = await g.caller("alice", "user"), await g.caller("anna", "approver")

        async def park(text):
            [call] = (await say(alice, world.session + text, text))["pending"]
            return f"/v1/sessions/{world.session}{text}/calls/{call['id']}"

        note, locate, doubt = await asyncio.gather(*map(park, ("note", "locate", "doubt")))
        link = {"type": "data", "source": {"media_type": "image/png", "url": g.url}}
        for path, body in [
            (f"{note}/confirm", {"input": {"text": "x"}}),
            (f"{note}/confirm", {"remember": True}),
            (f"{locate}/submit", {"output": [link]}),
            (f"{doubt}/confirm", {"rerun": 1}),
            (f"{doubt}/deny", {}),
            (f"{doubt}/submit", {"output": "It happened."}),
        ]:
            assert outcome(await alice.post(path, json=body)) == (403, "forbidden"), (path, body)
        assert outcome(await alice.post(f"{note}x/confirm")) == (404, "no_such_call")
        assert outcome(await alice.post(f"{note}/confirm")) == 200
        assert outcome(await alice.post(f"{locate}/submit", json={"output": {"lat": 1}})) == 200
        assert outcome(await anna.post(f"{doubt}/confirm")) == (409, "wrong_rerun")
        assert outcome(await anna.post(f"{doubt}/submit", json={"output": "It happened."})) == 200


async def test_a_sub_agent_is_read_and_answered_through_its_root(gateway, world):
    async with gateway(shop()) as g:
        alice, bob = await g.caller("alice", "user"), await g.caller("bob", "user")
        anna = await g.caller("anna", "approver")
        [call] = (await say(alice, world.session, "clerk"))["pending"]
        events = (await g.client.reply(world.session)).events(until="parked")
        [child] = [event.value["session"] async for event in events if event.type == "CUSTOM"]
        path = f"/v1/sessions/{child}"
        assert [(await who.get(path)).status_code for who in (alice, anna, bob)] == [200, 200, 404]
        assert outcome(await alice.post(f"{path}/interrupt")) == (409, "sub_agent")
        assert outcome(await anna.post(f"{path}/calls/{call['id']}/deny")) == (409, "sub_agent")
        root = f"/v1/sessions/{world.session}"
        assert outcome(await anna.post(f"{root}/calls/{call['id']}/deny")) == 200


async def test_an_approver_who_answers_each_page_meets_every_call_once(gateway):
    async with gateway(shop()) as g:
        replies = [await g.client.start("shop", "refund 5000", owner="bob") for _ in range(7)]
        for reply in replies:
            await reply.wait()
        maria, met, offset = await g.caller("maria", "manager"), [], 0
        while offset is not None and len(met) < 20:
            page = (await maria.get("/v1/pending", params={"limit": 2, "offset": offset})).json()
            for one in page["items"]:
                path = f"/v1/sessions/{one['session']}/calls/{one['id']}/deny"
                assert (await maria.post(path, json={})).is_success
                met.append(one["session"])
            offset = page["next"]
        assert sorted(met) == sorted(reply.session for reply in replies)
        for path in ("/v1/pending", f"/v1/sessions/{met[0]}/messages"):
            refused = await maria.get(path, params={"offset": "nonsense"})
            assert outcome(refused) == (422, "invalid_input")
            assert "Leave it out to begin again" in refused.text


@both_stores
async def test_pages_are_full_of_what_the_caller_may_see(gateway, world):
    async with gateway(shop()) as g:

        async def park(name, text, owner, tenant="acme"):
            details = {"session": world.session + name, "owner": owner, "labels": {"t": tenant}}
            await (await g.client.start("shop", text, **details)).wait()

        await park("own", "refund 5000", "maria")
        await park("note", "note", "maria")
        await park("small", "refund 5", "bob")
        await park("far", "refund 5000", "bob", "globex")
        await park("bobs", "refund 5000", "bob")
        await park("nobodys", "refund 5000", None)
        maria = await g.caller("maria", "user", "manager", t="acme")

        async def listed(path, **params):
            names, offset = [], 0
            while offset is not None:
                page = (
                    await maria.get(path, params=params | {"limit": 1, "offset": offset})
                ).json()
                assert page["items"] or not offset
                names += [one.get("session", one["id"]) for one in page["items"]]
                offset = page["next"]
            return " ".join(name.removeprefix(world.session) for name in names)

        assert await listed("/v1/sessions") == "nobodys bobs note own"
        assert await listed("/v1/sessions", owner="bob") == "bobs"
        assert await listed("/v1/sessions", labels="t=globex") == ""
        assert await listed("/v1/sessions", answered_by="approver") == ""
        assert await listed("/v1/pending") == "own note bobs nobodys"
        assert await listed("/v1/pending", answerable=True) == "note bobs nobodys"
        assert await listed("/v1/pending", session=world.session + "small") == ""
        await maria.delete(f"/v1/sessions/{world.session}own")
        await g.client.update_session(world.session + "bobs", hidden=True)
        assert await listed("/v1/sessions") == "nobodys bobs note"
        assert await listed("/v1/sessions", hidden=True) == "bobs own"
        usage = (await maria.get("/v1/usage?by=owner")).json()["items"]
        assert [(row["owner"], row["calls"]) for row in usage] == [("maria", 2)]
        assert outcome(await maria.get("/v1/sessions?label=t")) == (422, "invalid_input")


async def test_an_admin_stays_within_its_labels(gateway, world):
    path = f"/v1/sessions/{world.session}"
    async with gateway(shop()) as g:
        admin = await g.caller("adam", "admin", tenant="acme")
        body = {"agent": "shop", "input": "Hi", "labels": {"tenant": "globex"}}
        assert outcome(await admin.post(f"{path}/messages", json=body)) == (403, "forbidden")
        await say(admin, world.session, "Hi", owner="alice", labels={"plan": "gold"})
        assert (await g.client.session(world.session)).labels == {"plan": "gold", "tenant": "acme"}
        moved = await admin.patch(path, json={"labels": {"tenant": "globex"}})
        assert outcome(moved) == (403, "forbidden")
        changed = (await admin.patch(path, json={"labels": {}})).json()
        assert (changed["owner"], changed["labels"]) == ("alice", {"tenant": "acme"})
        body = {"agent": "shop", "input": "Hi", "owner": "bob"}
        assert outcome(await admin.post(f"{path}/messages", json=body)) == (409, "wrong_owner")


async def test_mounted_under_a_prefix_behind_a_cookie(gateway, world):
    def authenticate(request):
        return Principal(name, ["user"]) if (name := request.cookies.get("name")) else None

    shop_site = "https://shop.example"
    async with gateway(shop()) as g:
        outer = FastAPI()
        outer.mount("/ai", create_app(g.client, authenticate=authenticate, origins=[shop_site]))
        async with serving(outer) as url:
            http = await g.caller("adam", "admin")
            http.base_url = url
            assert outcome(await http.get("/ai/v1/sessions")) == (401, "unauthenticated")
            http.headers = {"Cookie": "name=alice"}
            path = f"/ai/v1/sessions/{world.session}%2F1"
            started = await http.post(f"{path}/messages", json={"agent": "shop", "input": "Hi"})
            async with http.stream("GET", started.headers["location"] + "/events") as stream:
                assert [f["data"]["type"] async for f in frames_of(stream)][-1] == "REPLY_END"
            assert (await http.get("/ai/openapi.json")).json()["servers"] == [{"url": "/ai"}]

            async def from_site(origin):
                headers = {"Origin": origin, "Sec-Fetch-Site": "cross-site"}
                return await http.post(f"{path}/interrupt", headers=headers)

            assert outcome(await from_site("https://other.example")) == (403, "forbidden")
            allowed = await from_site(shop_site)
            assert allowed.status_code == 204
            assert allowed.headers["access-control-allow-origin"] == shop_site

            # Over plain HTTP, a browser names only the origin.
            origins = {"http://other.example": 403, "null": 403, url: 204, shop_site: 204}
            for origin, status in origins.items():
                answer = await http.post(f"{path}/interrupt", headers={"Origin": origin})
                assert answer.status_code == status, origin


async def test_with_no_worker_up_an_answer_counts_and_an_edit_waits(world):
    async with world.connect() as client, gateway_on(client) as g:
        alice, anna = await g.caller("alice", "user"), await g.caller("anna", "approver")
        async with world.serve(shop()):
            await say(alice, world.session, "doubt")
        path = f"/v1/sessions/{world.session}/calls/call_1"
        [before] = await client.pending(world.session)
        edit = {"rerun": 1, "input": json.loads(before.input)}
        queued = await anna.post(f"{path}/confirm", json=edit)
        assert (queued.status_code, queued.json()) == (202, {"status": "queued"})
        assert await client.pending(world.session) == [before]
        accepted = await anna.post(f"{path}/confirm", json={"rerun": 1})
        assert (accepted.json(), await client.pending()) == ({"status": "accepted"}, [])
        async with world.serve(shop()):

            async def asks_again():
                return [call for call in await client.pending(world.session) if call.rerun == 2]

            await until(asks_again)
            stale = await anna.post(f"{path}/deny", json={"version": before.version})
            assert outcome(stale) == (409, "call_changed")
