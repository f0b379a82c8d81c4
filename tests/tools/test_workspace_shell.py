import asyncio
import sys
from subprocess import PIPE

import pytest

from perdure.tools.base import ToolContext
from perdure.tools.running import run_tool
from tests.tools.harness import TOOLS, is_gone, until, use

STUBBORN = "trap '' TERM; sleep 600 & echo $!; wait"
NOT_TEXT = "[\ufffd stands for output that is not UTF-8 text. Pipe it through iconv or od.]"


def start(root, command):
    return run_tool(TOOLS["shell"], ToolContext(working_directories=(root,)), {"command": command})


@pytest.mark.parametrize(
    ("command", "text", "code"),
    [
        ("echo a; echo b >&2", "a\nb\n[Exit code 0]", 0),
        ("printf 'a\\377'; exit 3", f"a\ufffd\n{NOT_TEXT}\n[Exit code 3]", 3),
        ("printf 'a\\303'", f"a\ufffd\n{NOT_TEXT}\n[Exit code 0]", 0),
        ("printf 'a\\0b\\0'", f"a\0b\0\n{NOT_TEXT}\n[Exit code 0]", 0),
        ("printf '\\303'; sleep 0.1; printf '\\251'", "é\n[Exit code 0]", 0),
        ("printf '\\357\\277\\275'", "\ufffd\n[Exit code 0]", 0),
        ("cat", "[Exit code 0]", 0),
        ("kill -9 $$", "[Killed by signal 9]", -9),
    ],
)
async def test_output_and_exit_code(tmp_path, command, text, code):
    outcome = await use("shell", tmp_path, command=command)
    assert (outcome.text, outcome.metadata) == (text, {"exit_code": code})
    assert outcome.state == ("error" if code else "success")


async def test_folder_and_environment(tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "made-up")
    monkeypatch.setenv("COLOUR", "blue")
    outcome = await use("shell", tmp_path, command="echo $PWD ${OPENAI_API_KEY-unset} $COLOUR")
    assert outcome.text.startswith(f"{tmp_path} unset blue\n")


async def test_a_missing_folder_is_an_error(tmp_path):
    with pytest.raises(FileNotFoundError):
        await use("shell", tmp_path / "gone", command="true")


async def test_long_output_keeps_both_ends(tmp_path):
    text = (await use("shell", tmp_path, command="seq 500000")).text
    assert text.startswith("1\n2\n") and text.endswith("\n500000\n[Exit code 0]")
    assert "characters cut]" in text and len(text) < 50_100


async def test_a_timeout_ends_the_group(tmp_path):
    outcome = await use("shell", tmp_path, command=STUBBORN, timeout=3)
    assert outcome.state == "error" and "Ended after 3 s" in outcome.text
    await until(lambda: is_gone(int(outcome.text.split()[0])))


async def test_a_killed_worker_takes_the_group_with_it(tmp_path):
    program = (
        "import asyncio, pathlib, sys\n"
        "from tests.tools.test_workspace_shell import STUBBORN, start\n"
        "async def main():\n"
        "    async for chunk in start(pathlib.Path(sys.argv[1]), STUBBORN):\n"
        "        print(chunk.output, flush=True)\n"
        "asyncio.run(main())"
    )
    worker = await asyncio.create_subprocess_exec(
        sys.executable, "-c", program, tmp_path, stdout=PIPE
    )
    pid = int(await worker.stdout.readline())
    assert not is_gone(pid)
    worker.kill()
    await worker.wait()
    await until(lambda: is_gone(pid))


async def test_cancelling_ends_the_group(tmp_path):
    stream = start(tmp_path, STUBBORN)
    pid = int((await anext(stream)).output)
    waiting = asyncio.ensure_future(anext(stream))
    await asyncio.sleep(0)
    waiting.cancel()
    with pytest.raises(asyncio.CancelledError):
        await waiting
    await until(lambda: is_gone(pid))


async def test_closing_the_stream_lets_the_command_clean_up(tmp_path):
    stream = start(tmp_path, "trap 'touch tidy; exit' TERM; echo ready; while :; do :; done")
    await anext(stream)
    await stream.aclose()
    assert (tmp_path / "tidy").exists()


async def test_a_background_child_does_not_hold_the_call(tmp_path):
    outcome = await use("shell", tmp_path, command="sleep 600 & echo $!", timeout=600)
    assert outcome.state == "success"
    await until(lambda: is_gone(int(outcome.text.split()[0])))
