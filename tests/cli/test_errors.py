"""Mistakes get one line that says what to do."""

import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest

from perdure import ConfigurationError, PerdureError
from perdure.cli.arguments import values
from perdure.cli.process import app_loading
from tests.cli.program import APP

HEAD = "from perdure import Agent, tool\nfrom perdure.testing import ScriptedModel as M\n"
TWO = HEAD + "a = Agent('first', model=M())\nb = Agent('second', model=M())\nboth = [a, b]"


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def load(source, app="mine.py"):
        sys.modules.pop("mine", None)
        Path("mine.py").write_text(source)
        return app_loading.load(app)

    yield load
    sys.modules.pop("mine", None)


@pytest.mark.parametrize(
    ("source", "app", "message"),
    [
        ("", "absent.py", "no Python file absent.py"),
        ("", "absent.module", "no module absent.module"),
        ("", "mine", "has no agents"),
        ("\ndef (", "mine.py", "mine.py:2: SyntaxError"),
        ("\nimport absent", "mine", "mine.py:2: ModuleNotFoundError"),
        ("import json\njson.loads('')", "mine.py", "mine.py:2: JSONDecodeError"),
        ("raise SystemExit(0)", "mine.py", "mine.py:1: SystemExit"),
        (HEAD + "Agent('a', model='opnai:x')", "mine.py", "mine.py:3: .*mean 'openai:x'"),
        (HEAD + "Agent('a', model=M(), tools=[len])", "mine.py", "mine.py:3: .*not a tool"),
        (TWO, "mine.py:c", "no Agent 'c'. It has: a, b"),
    ],
)
def test_a_broken_app(load, source, app, message):
    with pytest.raises(ConfigurationError, match=message):
        load(source, app)


def test_choosing_an_agent(load):
    assert load(TWO, "mine.py:b").choose(None).name == "second"
    assert load(TWO, "mine:first").choose(None).name == "first"
    both = load(TWO, "mine.py:both")
    assert both.choose("second").name == "second"
    for name in (None, "third"):
        with pytest.raises(PerdureError, match="--agent from: first, second"):
            both.choose(name)


@pytest.mark.parametrize("text", ["30", "-1d", "1y", "9" * 20 + "w"])
def test_a_bad_age(text):
    with pytest.raises(ConfigurationError, match="such as 30d"):
        values.duration(text, "--older-than")


async def test_a_missing_key(perdure):
    Path("real.py").write_text(HEAD + "a = Agent('a', model='anthropic:x')")
    ended = await perdure("run", "real.py", "Hello", code=2)
    assert ended.err.startswith("error: ANTHROPIC_API_KEY is not set")
    assert ended.err.count("\n") == 1


async def test_no_server(perdure):
    ended = await perdure("worker", APP, env={"TEMPORAL_ADDRESS": "127.0.0.1:9"}, code=6)
    assert "127.0.0.1:9" in ended.err and "perdure dev" in ended.err


async def test_a_busy_session_and_another_store(perdure, park, world, tmp_path):
    await park('pay {"to": "a"}')
    assert "is busy" in (await perdure("run", APP, "Hi", "-s", world.session, code=4)).err
    elsewhere = {"PERDURE_STORE": f"sqlite:///{tmp_path}/other.db"}
    assert "PERDURE_STORE" in (await perdure("run", APP, "Hi", env=elsewhere, code=6)).err


async def test_bad_arguments(perdure):
    assert "an object" in (await perdure("approve", "s", "c", "--input", "[]", code=2)).err
    assert "--file" in (await perdure("submit", "s", "c", code=2)).err
    assert r"\x1b" in (await perdure("worker", "\x1b.py", code=2)).err


def test_help_and_version_import_nothing_slow():
    def run(option):
        command = [sys.executable, "-X", "importtime", "-m", "perdure", option]
        return subprocess.run(command, capture_output=True, text=True, check=True)

    helped = run("--help")
    imported = {line.rpartition("|")[2].strip() for line in helped.stderr.splitlines()}
    assert "typer" in imported and "doctor" in helped.stdout
    assert not imported & {"temporalio", "pydantic", "sqlalchemy", "rich", "prompt_toolkit"}
    assert run("--version").stdout == f"perdure {version('perdure')}\n"
