"""Answering, looking and tidying up, from any shell."""

import getpass
import json
import os
import signal
from pathlib import Path

from perdure import Usage
from perdure.store.replies import tool_calls
from tests.support.common import agent, events_of, results_of, until

NO_SERVER = {"TEMPORAL_ADDRESS": "127.0.0.1:9"}


async def test_approve_and_show(perdure, client, park, world):
    session = world.session
    reply = await park('pay {"to": "a"} & {"to": "b"}')
    edit = ("--input", '{"to": "z"}', "--remember", "--by", "ann", "--json")
    assert (await perdure("approve", session, "call_1", *edit)).json["receipt"] == "accepted"
    await reply.result()
    assert Path("ledger").read_text() == "z\nb\n"
    assert "has ended" in (await perdure("approve", session, "call_1", code=4)).err

    await client._store.write(tool_calls.keep_late_result, session, "call_2", "paid after all")
    shown = (await perdure("show", session, env=NO_SERVER)).out
    for text in ('to: "z"', "approved by ann  20", 'had been:\n  │ to: "a"', "paid after all"):
        assert text in shown


async def test_deny_and_interrupt(perdure, client, park, world):
    reply = await park('pay {"to": "a"} & {"to": "b"}')
    await perdure("deny", world.session, "call_1", "--reason", "too dear")
    assert "too dear" in (await results_of(client, world.session))["call_1"].text
    assert (await client.calls(world.session))[0].decisions[0].by == getpass.getuser()
    await perdure("interrupt", world.session)
    assert (await reply.result()).finished_reason == "interrupted"
    assert (await perdure("interrupt", world.session, "--json")).json["receipt"] == "idle"


async def test_submit_and_rerun(perdure, client, park, world):
    reply = await park('measure {"what": "a"} & {"what": "b"}')
    await perdure("submit", world.session, "call_1", "-", input="2 m\n")
    await reply.wait()
    Path("result").write_text("no tape")
    await perdure("submit", world.session, "call_2", "--file", "result", "--state", "error")
    await reply.result()
    results = (await results_of(client, world.session)).values()
    assert [(r.state, r.text) for r in results] == [("success", "2 m\n"), ("error", "no tape")]

    reply = await park("wire")
    [call] = await client.pending()
    await perdure("approve", world.session, call.id, "--rerun", "1")
    assert (await reply.result()).text == "Outcome success: wired"


async def test_events(perdure, park, world):
    reply = await park('pay {"to": "a"}')
    so_far = await perdure("events", world.session, "--json", "--after", "2", env=NO_SERVER)
    lines = [json.loads(line) for line in so_far.out.splitlines()]
    assert (lines[0]["offset"], lines[-1]["type"]) == (3, "REQUIRE_USER_CONFIRM")

    following, quitting = (perdure.start("events", world.session, "-f", "--json") for _ in "ab")
    await until(lambda: all("REQUIRE_USER_CONFIRM" in p.out for p in (following, quitting)))
    quitting.process.send_signal(signal.SIGINT)
    assert not (await quitting.ended(130)).err
    await reply.confirm("call_1")
    lines = [json.loads(line) for line in (await following.ended()).out.splitlines()]
    assert lines == [event.dump() for event in await events_of(reply)]


async def test_a_closed_pipe_is_no_error_to_report(perdure, park, world):
    await park('pay {"to": "a"}')
    reading, writing = os.pipe()
    os.close(reading)
    for arguments in (["show", world.session], ["sessions", "--json"]):
        assert not (await perdure(*arguments, stdout=writing, code=141)).err
    os.close(writing)


async def test_usage_prune_and_delete(perdure, world):
    session, spent = world.session, Usage(input_tokens=10, output_tokens=5)
    async with world.serve(agent(["One.", spent], ["Two.", spent])) as client:
        first = await (await client.start("helper", "1", session=session)).result()
        await (await client.start("helper", "2", session=session)).result()
        assert (await perdure("prune", "--json")).json == {"pruned": 0}
        assert "2 replies" in (await perdure("prune", "--older-than", "0s", env=NO_SERVER)).out
        assert "pruned" in (await perdure("events", session, "--reply", first.reply_id, code=5)).err

        shown = (await perdure("show", session, "--json")).json
        assert (len(shown["messages"]), shown["usage"]["input_tokens"]) == (4, 20)

        assert "--yes" in (await perdure("delete", session, code=2)).err
        await perdure("delete", session, "--yes")
        assert not await client.sessions()


async def test_looking_creates_no_store(perdure, tmp_path):
    env = NO_SERVER | {"PERDURE_STORE": None}
    assert (await perdure("sessions", "--json", env=env)).json == []
    assert "no store" in (await perdure("show", "x", code=5)).err
    assert not list(tmp_path.iterdir())
