"""Text from users, models and tools stays text."""

import io
import json
import re
from pathlib import Path

import pytest

from perdure.cli.terminal.call_display import input_lines
from perdure.cli.terminal.markdown import markdown
from perdure.cli.terminal.screen import Screen
from tests.cli.program import APP

STEERING = "\x1b]0;title\x07\x1b[2J\x9b2J\u202e\r[red]x[/]:smile:"
SPELLED = r"\x1b]0;title\x07\x1b[2J\x9b2J\u202e\r[red]x[/]:smile:"
BROKEN = "\0\ud800"


def is_inert(text):
    return not re.search("[\0\x07\x9b\u202e]|\x1b(]|\\[2J)", text)


async def test_reports(perdure, client, world):
    session = world.session + STEERING
    input = json.dumps({"to": STEERING + BROKEN})
    reply = await client.start("clerk", f"pay {input} & {input}", session=session)
    await reply.wait()
    await reply.confirm("call_1", by=STEERING)
    await reply.wait()

    for arguments in (["sessions"], ["pending"], ["show", session], ["events", session]):
        ended = await perdure(*arguments)
        assert is_inert(ended.out) and "[red]x[/]:smile:" in ended.out, ended
    [call] = (await perdure("pending", "--json")).json
    assert (call["session"], call["input"]) == (session, input)


async def test_a_reply_on_a_terminal(perdure):
    Path("speech").write_text(
        f"**Bold** {STEERING}{BROKEN} end", errors="surrogatepass", newline=""
    )
    run = perdure.at_terminal("run", APP, "recite speech")
    await run.ended()
    assert is_inert(run.raw.decode())
    assert r"Bold \x1b]0;title\x07" in run.text and r"[red]x[/]:smile:\x00\ud800 end" in run.text


@pytest.mark.parametrize(
    "text",
    [
        "[here](http://127.0.0.1/elsewhere 'title')",
        "![alt](http://127.0.0.1/pixel)",
        "[name]: http://127.0.0.1/reference",
        "<!-- a comment -->",
        "a <span hidden> b",
        "&#x202e; &#13;",
        ">" * 30 + " deep",
        "a 👩\u200d💻 writes 10\u202f000",
    ],
)
def test_markdown_hides_nothing(text):
    screen = Screen(io.StringIO())
    screen.print(markdown(text))
    assert screen.file.getvalue().strip() == text


def test_a_line_is_one_line():
    screen = Screen(io.StringIO())
    screen.say(STEERING + "\n" + "x" * 500)
    assert screen.file.getvalue() == SPELLED + r"\n" + "x" * 500 + "\n"


@pytest.mark.parametrize(
    ("raw", "lines"),
    [
        (r'{"run": "\u0072m é"}', ['run: "rm é"']),
        ('{"a": "1", "b": 1}', ['a: "1"', "b: 1"]),
        (r'{"a": "x\n\n \ny"}', [r'a: "x\n\n \n"', '  "y"']),
        (r'{"a: 1\nb": 2}', [r'"a: 1\nb": 2']),
        (r'{"a": "\u200b\u3164\ufe0f\u00a0"}', [r'a: "\u200b\u3164\ufe0f\xa0"']),
        ('{"a": 1, "a": 2}', ['{"a": 1, "a": 2}']),
        ('{"a":\n', [r'{"a":\n']),
    ],
)
def test_inputs_are_unambiguous(raw, lines):
    assert input_lines(raw) == lines
