"""Calls that may have happened, the calls that they hold, and messages that nobody has read."""

import shlex
from datetime import timedelta
from pathlib import Path

import pytest

from perdure.cli.terminal.screen import age
from tests.cli.app import clerk
from tests.cli.program import APP
from tests.support.common import both_stores, until

MENU = "[l]ater:"
NO_SERVER = {"TEMPORAL_ADDRESS": "127.0.0.1:9"}
SEND, PAY = 'send {"to": "bob"}', 'pay {"to": "bob"}'


def printed(text, start):
    """The arguments of the first command in some output that begins like this."""
    lines = (line for line in text.splitlines() if line.startswith(f"  perdure {start} "))
    return shlex.split(next(lines))[1:]


def payments():
    return Path("ledger").read_text().split() if Path("ledger").exists() else []


@pytest.fixture
async def held(client, park, world):
    """A reply whose `send` is held by an earlier one, which paid and then timed out."""
    await (await client.start("clerk", SEND, session=world.session)).result()
    return await park('send {"to": "robert"}')


@both_stores
async def test_a_doubt_is_told_listed_and_settled(perdure, world):
    ran = await perdure("run", APP, SEND, "-s", world.session, "--owner", "ann", "-l", "tenant=a")
    assert "→ may have happened" in ran.err and "1 call may have happened" in ran.err

    async def look(*arguments, **options):
        return await perdure(*arguments, env=NO_SERVER, **options)

    listed = (await look("unsettled", "-l", "tenant=a", "--role", "approver")).out
    assert all(text in listed for text in ('to: "bob"', "the bank is slow", "Owner   ann"))
    assert (await look("unsettled", "--owner", "eve", "--json")).json == []
    assert "1 call may have happened. See `perdure unsettled`" in (await look("pending")).err
    assert "→ may have happened" in (await look("show", world.session)).out
    checks = (await look("doctor", "--json", code=1)).json["checks"]
    [doubts] = [check for check in checks if check["check"] == "doubts"]
    assert doubts["status"] == "note" and "perdure settle" in doubts["detail"]

    assert "--happened" in (await look("settle", world.session, "call_1", code=2)).err
    settle = printed(ran.err, "settle")
    settled = (await look(*settle, "--output", "receipt 7", "--by", "max", "--json")).json
    assert (settled["happened"], settled["in_doubt"]) == (True, False)
    assert "settled by max" in (await look(*settle, code=4)).err
    assert "No call is in doubt" in (await look("unsettled")).err
    shown = (await look("show", world.session)).out
    assert 'settled as "happened" by max: receipt 7' in shown and "→ happened, says max" in shown
    assert "call_1 happened, says max" in (await perdure("run", APP, "-s", world.session)).err


async def test_yes_does_not_approve_a_held_call(perdure, held, world):
    ran = await perdure("run", APP, "-s", world.session, "--yes", "--json", code=3)
    assert [call["id"] for call in ran.json["unsettled"]] == ["call_1"]
    assert "The earlier send call_1 may have happened" in ran.err
    assert (
        f"What holds send {ran.json['pending'][0]['id']}"
        in (await perdure("show", world.session)).out
    )
    assert payments() == ["bob"]


@pytest.mark.parametrize(
    ("verb", "happened", "paid"), [("approve", False, ["bob", "robert"]), ("deny", True, ["bob"])]
)
async def test_the_answer_to_a_held_call_settles_the_earlier(
    perdure, client, held, world, verb, happened, paid
):
    [call] = await client.pending()
    unseen = await perdure("approve", world.session, call.id, code=4)
    assert 'to: "bob"' in unseen.err and payments() == ["bob"]
    card = (await perdure("pending")).out
    assert "is held" in card and 'to: "robert"' in card and 'to: "bob"' in card
    await perdure(*printed(card, verb))
    await held.result()
    assert ((await client.calls(world.session))[0].happened, payments()) == (happened, paid)


async def test_settling_releases_the_held_call(perdure, held, world):
    await perdure("settle", world.session, "call_1", "--did-not-happen")
    assert (await held.result()).text == "Outcome success: sent to robert"


async def test_a_plain_denial_says_that_the_doubt_remains(perdure, client, held, world):
    [call] = await client.pending()
    assert "perdure settle" in (await perdure("deny", world.session, call.id)).err


@pytest.mark.parametrize(
    ("finding", "question", "keys", "happened", "paid"),
    [
        ("h", "as well?", ["n", ""], True, ["bob"]),
        ("d", "now?", ["r"], False, ["bob", "robert"]),
        ("u", "as well?", ["r"], None, ["bob", "robert"]),
    ],
)
async def test_a_prompt_settles_the_earlier_call(
    perdure, client, held, world, finding, question, keys, happened, paid
):
    run = perdure.at_terminal("run", APP, "-s", world.session, "--yes")
    await run.expect(
        'to: "robert"', "may have happened", 'to: "bob"', "What became of send call_1?"
    )
    await run.answer(MENU, finding)
    await run.expect(question)
    await run.answer(MENU, "y")  # a habit must not be enough
    await run.expect("Deny it")
    for prompt, key in zip((MENU, "Why not?"), keys, strict=False):
        await run.answer(prompt, key)
    await run.ended()
    earlier = (await client.calls(world.session))[0]
    assert (earlier.in_doubt, earlier.happened, payments()) == (False, happened, paid)
    assert "[a]lways" not in run.text


async def test_an_approval_fits_only_what_was_shown(perdure, client, park, world):
    reply = await park(PAY)
    stale = printed((await perdure("pending")).out, "approve")
    await client.start("clerk", "Do not pay", session=world.session, on_busy="steer")
    for arguments in (stale, ["approve", world.session, "call_1"]):
        refused = await perdure(*arguments, code=4)
        assert "has not read this from user:\n  │ Do not pay" in refused.err
    assert "Do not pay" in (await perdure("run", APP, "-s", world.session, "--yes", code=3)).err
    assert "│ Do not pay" in (await perdure("show", world.session)).out
    assert payments() == []

    await perdure(*printed(refused.err, "approve"))
    await reply.result()
    assert payments() == ["bob"]


async def test_a_prompt_is_asked_anew_when_a_message_comes(perdure, client, park, world):
    await park(PAY)
    run = perdure.at_terminal("run", APP, "-s", world.session)
    await run.expect(MENU)
    await client.start("clerk", "Really?", session=world.session, on_busy="steer")
    await run.expect("It has changed", "Really?")
    await run.answer(MENU, "y")
    await run.ended()
    assert payments() == ["bob"]


async def test_an_approver_learns_that_a_rule_stopped_the_call(perdure, world):
    async with world.serve(clerk) as client:
        await (await client.start("clerk", PAY, session=world.session)).wait()
    async with world.serve(clerk.replace(rules=[{"tool_name": "pay", "behavior": "deny"}])):
        approved = await perdure("approve", world.session, "call_1", code=4)
    assert "denied and did not run" in approved.out and "deny rule" in approved.out
    assert "Stopped " in (await perdure("show", world.session)).out
    assert payments() == []


async def test_ctrl_c_stops_everything_and_gives_the_text_back(perdure, client, world):
    chat = perdure.at_terminal("chat", APP, "-s", world.session)
    await chat.answer(">", "hold")
    await until(Path("holding").exists)
    await client.start("clerk", "one more thing", session=world.session, on_busy="queue")
    chat.press("\x03")
    await chat.expect("Taken back unread", "one more thing", "> one more thing")
    chat.press(", please\r")
    await chat.expect("Heard one more thing, please")
    said = [one.text for one in await client.history(world.session) if one.role == "user"]
    assert said == ["hold", "one more thing, please"]


async def test_interrupt_can_stop_everything(perdure, client, world):
    await client.start("clerk", "hold", session=world.session)
    await until(Path("holding").exists)
    await client.start("clerk", SEND, session=world.session, on_busy="queue")
    stopped = await perdure("interrupt", world.session, "--all")
    assert f"│ {SEND}" in stopped.out and "hold  call_1" in stopped.err
    snapshot = await client.snapshot(world.session)
    assert (snapshot.session.finished_reason, snapshot.unread, payments()) == (
        "interrupted",
        [],
        [],
    )


async def test_delete_can_stop_first(perdure, client, park, world):
    await park(PAY)
    await client.start("clerk", SEND, session=world.session, on_busy="queue")
    assert "--stop" in (await perdure("delete", world.session, "--yes", code=4)).err
    await perdure("delete", world.session, "--yes", "--stop")
    assert (await client.sessions(), await client.pending(), payments()) == ([], [], [])


async def test_delete_prints_the_doubts_that_it_erases(perdure, client, world):
    await (await client.start("clerk", SEND, session=world.session)).result()
    deleted = await perdure("delete", world.session, "--yes")
    assert 'call_1  may have happened\n  │ to: "bob"' in deleted.err


@pytest.mark.parametrize(
    ("seconds", "words"),
    [(-5, "less than a minute"), (60, "1 minute"), (7300, "2 hours"), (86_400 * 40, "40 days")],
)
def test_an_age_is_told_in_its_largest_unit(seconds, words):
    assert age(timedelta(seconds=seconds)) == words
