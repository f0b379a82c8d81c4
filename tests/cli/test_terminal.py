"""`chat` and other questions, on a terminal."""

import re
from pathlib import Path

from tests.cli.program import APP
from tests.support.common import until

MENU = "[l]ater:"


async def test_deny_approve_and_always_allow(perdure, world):
    chat = perdure.at_terminal("chat", APP, "--session", world.session, "--by", "ann")
    await chat.answer(">", 'pay {"to": "a"} & {"to": "b"} & {"to": "c"} & {"to": "d"}')
    await chat.expect('to: "a"')
    await chat.answer(MENU, "")
    await chat.expect("allow pay (any input)")
    await chat.answer(MENU, "n")
    await chat.answer("Why not?", "too dear")
    await chat.expect('to: "b"')
    await chat.answer(MENU, "y")
    await chat.expect('to: "c"')
    await chat.answer(MENU, "always")
    await chat.expect('to: "d"', "Outcome success: paid d", ">")
    chat.press("\x04")
    await chat.expect(f"--session {world.session}")
    await chat.ended()

    assert Path("ledger").read_text() == "b\nc\nd\n"
    async with world.connect() as client:
        decisions = [d for call in await client.calls(world.session) for d in call.decisions]
    assert [(d.verdict, d.by, d.reason) for d in decisions] == [
        ("denied", "ann", "too dear"),
        ("approved", "ann", None),
        ("approved", "ann", None),
    ]


async def test_ctrl_c_interrupts_the_reply_and_not_the_chat(perdure):
    chat = perdure.at_terminal("chat", APP)
    await chat.answer(">", "hold")
    await until(Path("holding").exists)
    chat.press("\x03")
    await chat.expect("may have happened", "I was interrupted", "perdure settle")
    await chat.answer(">", 'pay {"to": "a"}')
    await chat.expect(MENU)
    chat.press("\x03")
    await chat.expect("interrupted before it ran", ">")
    chat.press("\x03")
    await chat.expect("Ctrl-D leaves")
    await chat.answer(">", "hello")
    await chat.expect("Heard hello")
    assert not Path("ledger").exists()


async def test_a_session_resumes_at_its_pending_approval(perdure, world):
    chat = perdure.at_terminal("chat", APP, "--session", world.session)
    await chat.answer(">", 'pay {"to": "a"}')
    await chat.answer(MENU, "later")
    await chat.ended(3)

    chat = perdure.at_terminal("chat", APP, "--session", world.session)
    await chat.expect('to: "a"')
    await chat.answer(MENU, "y")
    await chat.expect("Outcome success: paid a", ">")
    assert Path("ledger").read_text() == "a\n"


async def test_a_question_goes_away_when_it_is_settled_elsewhere(perdure, world, client):
    chat = perdure.at_terminal("chat", APP, "--session", world.session)
    await chat.answer(">", 'pay {"to": "a"}')
    await chat.expect(MENU)
    await (await client.reply(world.session)).confirm("call_1", by="bob", input={"to": "z"})
    await chat.expect("no longer waits", "approved by bob", 'to: "z"', "Outcome success: paid z")
    await chat.answer(">", "offer")
    await chat.expect("Outcome denied", "confirm_timeout")
    await chat.answer(">", "hello")
    await chat.expect("Heard hello")


async def test_external_calls_and_unknown_outcomes(perdure):
    chat = perdure.at_terminal("chat", APP)
    await chat.answer(">", 'measure {"what": "the door"}')
    await chat.expect("waits for a result")
    await chat.answer(MENU, "s")
    await chat.answer("Result:", "2 m")
    await chat.expect("Outcome success: 2 m")
    await chat.answer(">", "wire")
    await chat.expect("may have happened")
    await chat.answer(MENU, "y")  # a habit must not be enough
    await chat.expect("may repeat its effect")
    await chat.answer(MENU, "r")
    await chat.expect("Outcome success: wired")


async def test_what_was_typed_before_a_question_does_not_answer_it(perdure, park, world):
    reply = await park('pay {"to": "a"}')
    run = perdure.at_terminal("run", APP, "--session", world.session, typed_ahead="y\r")
    await run.answer(MENU, "n")
    await run.answer("Why not?", "")
    await run.ended()
    assert "denied" in (await reply.result()).text


async def test_a_prompt_shows_all_of_a_long_input(perdure, park, world):
    payee = "first" + "\\n" * 500 + " " * 3000 + "<!-- x -->[red]" + "w" * 3000 + "last"
    await park(f'pay {{"to": "{payee}"}}')
    run = perdure.at_terminal("run", APP, "--session", world.session)
    await run.expect("begins above this screen", MENU)
    rows = re.findall("^  │ (.*)$", run.text, re.MULTILINE)
    assert "".join(rows).replace('"  "', "") == f'to: "{payee}"'
    assert max(map(len, rows)) <= 96


async def test_delete_asks_first(perdure, client, world):
    await (await client.start("clerk", "hello", session=world.session)).result()
    delete = perdure.at_terminal("delete", world.session)
    await delete.answer("[n]o:", "n")
    await delete.ended(1)
    assert await client.sessions()
    delete = perdure.at_terminal("delete", world.session)
    await delete.answer("[n]o:", "y")
    await delete.ended()
    assert not await client.sessions()
