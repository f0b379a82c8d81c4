"""Owners, labels, cost, forks and `resume`."""

import getpass
from datetime import datetime, timedelta
from pathlib import Path

import pytest

from perdure import ConfigurationError, Usage
from perdure.cli.arguments import values
from perdure.models import Prices
from perdure.testing import ScriptedModel, call
from tests.cli.program import APP
from tests.support.common import agent, recorder

NO_SERVER = {"TEMPORAL_ADDRESS": "127.0.0.1:9"}


def rows(table):
    return [line.split() for line in table.splitlines()]


async def test_lists_are_filtered_and_say_whose_and_how_much(perdure, world):
    turn = [call("pay"), Usage(input_tokens=1000, output_tokens=500)]
    priced = ScriptedModel(turn, prices=Prices(input=1000, output=2000))
    helper = agent(model=priced, tools=[recorder(answered_by="manager")])
    other = agent(turn, name="other", tools=[recorder()])
    ann, bob, eve = (f"{world.session}-{name}" for name in ("ann", "bob", "eve"))
    async with world.serve(helper, other) as client:
        for name, session, tenant in [
            ("helper", ann, "a"),
            ("helper", bob, "b=c"),
            ("other", eve, "a"),
        ]:
            details = {"owner": session[-3:], "labels": {"tenant": tenant}, "title": "T\x1b[2J"}
            await (reply := await client.start(name, "go", session=session, **details)).wait()
        await reply.interrupt()

    async def look(*arguments):
        return await perdure(*arguments, env=NO_SERVER)

    [head, row] = rows((await look("sessions", "-l", "tenant=a", "--status", "waiting")).out)
    assert (head[-3:], row[-3:]) == (["OWNER", "COST", "TITLE"], ["ann", "$2.0000", r"T\x1b[2J"])
    found = (await look("sessions", "--agent", "helper", "--owner", "bob", "--json")).json
    assert [(one["id"], one["cost"]) for one in found] == [(bob, 2)]

    first = await look("pending", "--role", "manager", "--limit", "1")
    rest = await look("pending", "--offset", first.err.partition("--offset ")[2].split()[0])
    assert (bob in first.out, bob in rest.out, "more" in rest.err) == (False, True, False)
    refused = await perdure("pending", "--offset", "next", code=4, env=NO_SERVER)
    assert "Leave it out to begin again" in refused.err
    why = ("Reason  No rule allows", "Role    manager", "Owner   ann", "tenant=a")
    assert all(text in first.out for text in why)
    assert [c["owner"] for c in (await look("pending", "-l", "tenant=b=c", "--json")).json] == [
        "bob"
    ]
    assert "No such call" in (await look("pending", "--owner", "ann", "--offset", "1")).err
    shown = (await look("show", ann)).out
    assert all(text in shown for text in (*why, r"Title   T\x1b[2J", "Cost    $2.0000"))

    spent = await look("usage", "--by", "labels.tenant", "--by", "agent", "--since", "1d")
    assert rows(spent.out) == [
        ["labels.tenant", "AGENT", "CALLS", "INPUT", "CACHED", "OUTPUT", "COST"],
        ["a", "helper", "1", "1,000", "0", "500", "$2.0000"],
        ["a", "other", "1", "1,000", "0", "500", "unpriced"],
        ["b=c", "helper", "1", "1,000", "0", "500", "$2.0000"],
    ]
    assert "leaves out 1,500 tokens in 1 call " in spent.err
    assert (await look("usage", "--until", "2020-01-01", "--json")).json == []


async def test_a_fork_is_resumed_and_asks_before_it_pays_again(perdure, client, world):
    session, fork = world.session, f"{world.session}-fork"
    details = ("--owner", "ann", "-l", "tenant=a", "--title", "Rent")
    await perdure("run", APP, 'pay {"to": "a"}', "-s", session, "--yes", *details)
    assert "nothing to resume" in (await perdure("resume", APP, session, code=4)).err
    refused = await perdure("chat", APP, "-s", session, "--owner", "bob", code=4)
    assert "does not belong to 'bob'" in refused.err

    forked = await perdure("fork", session, "--before", "call_1", "--to", fork)
    info = await client.session(fork)
    assert forked.out == f"{fork}\n" and "The earlier pay call_1 of session" in forked.err
    assert (info.owner, info.labels) == (f"cli:{getpass.getuser()}", {"tenant": "a"})
    assert info.title == "Fork of ann's chat: Rent"
    assert [one.id for one in await client.sessions(owner="ann")] == [session]
    hers = (await perdure("fork", session, "--owner", "ann", "--json")).json
    assert (hers["owner"], hers["title"]) == ("ann", "Rent")

    parked = await perdure("resume", APP, fork, "--yes", code=3)
    assert "happened, though the conversation no longer shows it" in parked.err
    assert "Effects that stand" in (await perdure("show", fork)).out
    assert Path("ledger").read_text() == "a\n"


async def test_resume_follows_a_reply_that_is_open(perdure, park, world):
    reply = await park('pay {"to": "a"}')
    done = (await perdure("resume", APP, world.session, "--yes", "--json")).json
    assert (done["reply_id"], done["text"]) == (reply.id, "Outcome success: paid a")


async def test_a_session_with_no_reply_yet(perdure, client, world):
    session, other = world.session, f"{world.session}-2"
    said = [{"id": "m1", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    for name in (session, other):
        await client.import_history(name, said)

    assert rows((await perdure("sessions")).out)[1] == [other, "new"]
    shown = (await perdure("show", session)).out
    assert "message m1" in shown and "Status  new" in shown
    shown = (await perdure("show", session, "--json")).json
    assert (shown["reply_id"], shown["status"], len(shown["messages"])) == ("", "ended", 2)
    assert not (await perdure("events", session)).out
    assert (await perdure("interrupt", session, "--json")).json["receipt"] == "idle"
    assert "no reply yet" in (await perdure("run", APP, "-s", session, code=5)).err

    chat = await perdure("chat", APP, "-s", session, "--title", "Late", input="more\n")
    assert chat.out.startswith("Heard more") and "keeps its labels and title" in chat.err
    await perdure("delete", other, "--yes")
    assert [one.id for one in await client.sessions()] == [session]


def test_labels_and_moments():
    assert values.labels(["a=", "b=c=d", "a="]) == {"a": "", "b": "c=d"}
    for pairs in (["a"], ["=b"], ["a=1", "a=2"]):
        with pytest.raises(ConfigurationError, match="--label"):
            values.labels(pairs)
    assert values.moment("2h", "--since") == timedelta(hours=2)
    assert values.moment("2026-12-01", "--since") == datetime(2026, 12, 1)
    for text in ("", "yesterday", "2 weeks", "2026-13-01"):
        with pytest.raises(ConfigurationError, match=r"--since is .* an age such as 7d"):
            values.moment(text, "--since")
