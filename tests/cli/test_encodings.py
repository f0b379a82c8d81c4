"""Files and pipes, as Windows writes them."""

import codecs
import signal
import subprocess
from pathlib import Path

import pytest

from perdure import ConfigurationError
from perdure.cli.terminal.user_input import read_text
from tests.cli.program import APP
from tests.support.common import results_of, until

TEXT = "café\n上海\n"  # in UTF-16, 上 holds the byte of a line feed
WINDOWS = TEXT.replace("\n", "\r\n")
SAVED = {
    "utf-8": WINDOWS.encode(),
    "utf-8 with a mark": WINDOWS.encode("utf-8-sig"),
    "utf-16-le": codecs.BOM_UTF16_LE + WINDOWS.encode("utf-16-le"),
    "utf-16-be": codecs.BOM_UTF16_BE + WINDOWS.encode("utf-16-be"),
}


@pytest.fixture
def piped(perdure):
    async def piped(data, *arguments, code=0):
        Path("piped").write_bytes(data)
        with Path("piped").open("rb") as stdin:
            return await perdure(*arguments, stdin=stdin, code=code)

    return piped


@pytest.mark.parametrize("data", SAVED.values(), ids=SAVED)
def test_a_file_gives_the_same_text_however_it_was_saved(tmp_path, data):
    (tmp_path / "f").write_bytes(data)
    assert read_text(str(tmp_path / "f")) == TEXT


@pytest.mark.parametrize(
    ("encoding", "cause"),
    [("cp1252", "not valid UTF-8"), ("utf-32", "UTF-32"), ("utf-16-le", "without a byte order")],
)
def test_any_other_file_is_refused_with_the_cause(tmp_path, encoding, cause):
    (tmp_path / "f").write_bytes("café".encode(encoding))
    with pytest.raises(ConfigurationError, match=f"f, which .*{cause}.* as UTF-8"):
        read_text(str(tmp_path / "f"))


async def test_run_and_submit_read_utf_16(perdure, piped, client, park, world):
    ended = await piped("café".encode("utf-16"), "run", APP, "-")
    assert ended.out == "Heard café on turn 1.\n"

    reply = await park('measure {"what": "a"}')
    Path("result").write_bytes(SAVED["utf-16-le"])
    await perdure("submit", world.session, "call_1", "--file", "result")
    await reply.result()
    assert (await results_of(client, world.session))["call_1"].text == TEXT


@pytest.mark.parametrize("saved", ["utf-8 with a mark", "utf-16-le"])
async def test_piped_chat_reads_each_line(piped, client, saved):
    ended = await piped(SAVED[saved], "chat", APP)
    assert ended.out == "Heard café on turn 1.\nHeard 上海 on turn 2.\n"


async def test_piped_chat_stops_at_a_line_that_is_not_text(piped, client):
    ended = await piped("tea\ncafé\nmilk\n".encode("cp1252"), "chat", APP, code=2)
    assert ended.out == "Heard tea on turn 1.\n"
    assert "not UTF-8 text at line 2" in ended.err


async def test_piped_chat_answers_a_short_line_before_more_comes(perdure, client):
    chat = perdure.start("chat", APP, stdin=subprocess.PIPE)
    with chat.process.stdin as stdin:
        stdin.write(b"a\n")
        await until(lambda: "Heard a on turn 1." in chat.out)
        chat.process.send_signal(signal.SIGINT)
        await chat.ended(130)
