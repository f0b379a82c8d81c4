"""Schedules, batches, questions and handoffs over HTTP."""

import asyncio

from perdure import ask_user_tool
from perdure.testing import call
from tests.gateway.conftest import frames_of
from tests.gateway.shop import outcome, say, settled, shop
from tests.support.common import agent, until


async def test_an_admins_jobs_stay_in_its_tenant(gateway, world):
    async with gateway(shop()) as g:
        admin = await g.caller("adam", "admin", tenant="acme")
        body = {"agent": "shop", "inputs": ["Hi", "refund 5"], "id": "a/b", "owner": "alice"}
        assert [outcome(await admin.post("/v1/batches", json=body)) for _ in "12"] == [202, 202]
        assert outcome(await admin.post("/v1/batches", json=body | {"inputs": ["x"]})) == (
            409,
            "id_taken",
        )
        for change, refusal in [
            ({"agent": "clerk"}, (404, "unknown_agent")),
            ({"labels": {"tenant": "globex"}}, (403, "forbidden")),
            ({"inputs": ["Hi", None]}, (422, "invalid_input")),
        ]:
            assert (
                outcome(await admin.post("/v1/batches", json=body | {"id": "c"} | change))
                == refusal
            )

        async def waits():
            return (await admin.get("/v1/batches/a%2Fb")).json()["progress"]["waits_for"]

        assert await until(waits) == {"approver": 1}
        await admin.post("/v1/batches/a%2Fb/cancel")
        await (await g.client.get_batch("a/b")).wait()
        page = (await admin.get("/v1/batches/a%2Fb/items?limit=1&offset=1")).json()
        assert [(one["index"], one["status"]) for one in page["items"]] == [(1, "failed")]
        assert (await admin.get("/v1/batches/a%2Fb")).json()["labels"] == {"tenant": "acme"}

        path = f"/v1/schedules/{world.queue}"
        body = {"agent": "shop", "input": "Hi", "cron": "0 9 29 2 *", "timezone": "Asia/Tokyo"}
        assert (await admin.put(path, json=body)).json()["next_at"].endswith("02-29T00:00:00+00:00")
        overlapping = (await admin.put(path, json=body | {"overlap": True})).json()
        assert [overlapping[name] for name in ("overlap", "skipped", "waits_for")] == [True, 0, {}]
        assert "Mars" in (await admin.put(path, json=body | {"timezone": "Mars"})).json()["detail"]
        await g.client.ensure_session(world.session, labels={"tenant": "globex"})
        anothers = await admin.put(path, json=body | {"session": world.session})
        assert outcome(anothers) == (404, "not_found")


async def test_only_a_handoff_opens_an_agent_that_is_not_offered(gateway, world):
    billing = agent(lambda request: f"Billing, turn {request.turn}.", name="billing")
    is_followed = asyncio.Event()

    async def hand_off(request):
        await is_followed.wait()
        return call("transfer_to_billing")

    triage = agent(hand_off, name="triage", handoffs=[billing])
    async with gateway(triage) as g:
        alice = await g.caller("alice", "user")

        async def chat(id):
            said = {"id": id, "role": "user", "content": "Hi"}
            body = {"threadId": world.session, "runId": id, "messages": [said]}
            async with alice.stream("POST", "/v1/agents/triage/ag-ui", json=body) as response:
                frames = frames_of(response)
                await anext(frames)
                is_followed.set()
                return [frame["data"] async for frame in frames]

        handoff = {
            "type": "CUSTOM",
            "name": "handoff",
            "value": {"from": "triage", "to": "billing"},
        }
        direct = await alice.post(
            "/v1/sessions/s/messages", json={"agent": "billing", "input": "x"}
        )
        assert outcome(direct) == (404, "unknown_agent")
        assert handoff in await chat("1")
        again = await alice.post(f"/v1/sessions/{world.session}/regenerate")
        assert (await settled(alice, again.headers["location"]))["result"]["handed_to"] == "billing"
        await chat("2")
        state = await say(alice, world.session, "More", agent="billing")
        assert state["result"]["text"] == "Billing, turn 3." and len(triage.model.requests) == 2


async def test_a_line_in_a_chat_answers_a_question(gateway, world):
    async with gateway(
        agent(call("ask_user", question="Which?"), "Good.", tools=[ask_user_tool()])
    ) as g:
        alice = await g.caller("alice", "user")
        for id, text in enumerate(["Hi", "The blue one"]):
            said = {"id": str(id), "role": "user", "parts": [{"type": "text", "text": text}]}
            body = {"id": world.session, "messages": [said]}
            stream = (await alice.post("/v1/agents/helper/ai-sdk", json=body)).text
        assert "Good." in stream and await g.client.pending() == []
        assert len(await g.client.replies(world.session)) == 1
