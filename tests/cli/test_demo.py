"""The demo: from the checkout, from a wheel, and from a git URL."""

import re
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import httpx2
import pytest

from tests.cli.program import own_home
from tests.models.servers import Answer, Call, FakeProvider
from tests.support.common import until

ROOT = Path(__file__).parents[2]


def sh(*command, cwd):
    ended = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stdout + ended.stderr
    return ended.stdout


def assert_paid_once_by_the_second_worker(text):
    first, second = re.findall(r"Process (\d+) is serving", text)
    assert f"Process {first} got SIGKILL" in text
    assert re.findall(r"paid by process (\d+)", text) == [second] != [first]
    assert "The refund was paid once." in text


async def answer(browser, owner, verb, **body):
    """Answer the call that waits for this owner, and return how the reply ends."""
    [call] = (await browser.get(f"/v1/pending?owner={owner}")).json()["items"]
    session = f"/v1/sessions/{call['session']}"
    body["version"] = call["version"]
    assert (await browser.post(f"{session}/calls/{call['id']}/{verb}", json=body)).is_success

    async def result():
        return (await browser.get(f"{session}/replies/{call['reply_id']}")).json().get("result")

    return (await until(result))["text"]


async def assert_the_console_outlives_its_worker(demo):
    [(url, token)] = await until(
        lambda: re.findall(r"(http://\S+)/sign-in#token=(\S+)", demo.out) or demo.process.poll(),
        timeout=120,
    )
    options = {"base_url": url, "headers": {"Origin": url}, "timeout": 90, "trust_env": False}
    async with httpx2.AsyncClient(**options) as browser:
        assert (await browser.post("/sign-in", json={"token": token})).is_success
        inbox = (await browser.get("/inbox")).text
        assert "teapot" in inbox and "may have happened" in inbox.lower()
        for file in re.findall(r'(?:href|src)="(static/[^"]+)"', inbox):
            assert (await browser.get(file)).is_success, file
        assert "got SIGKILL" in (await browser.post("/kill-worker", json={})).json()["say"]

        browser.headers["Authorization"] = f"Bearer {token}"
        assert "Paid $24.00" in await answer(browser, "alice", "confirm")

        [held] = (await browser.get("/v1/pending?owner=dave")).json()["items"]
        assert [earlier["status"] for earlier in held["held_by"]] == ["in_doubt"]
        assert demo.out.count("$86.50 for order 58") == 1
        said = await answer(browser, "dave", "deny", happened=True)
        assert "not sent the refund a second time" in said
        assert (await browser.get("/v1/unsettled")).json()["items"] == []
    demo.process.terminate()
    await demo.ended()


@pytest.fixture
def source(tmp_path):
    """A copy of what is packaged, as it is now rather than as it was last committed."""
    copy = tmp_path / "source"
    shutil.copytree(ROOT / "perdure", copy / "perdure", ignore=shutil.ignore_patterns("*.pyc"))
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, copy)
    return copy


def install(requirement, perdure, folder):
    """Into a new environment, which borrows only the dependencies from this one."""
    venv.create(folder, symlinks=True)
    python = folder / "bin" / "python"
    pip = (sys.executable, "-m", "pip", "--python", python)
    sh(*pip, "install", "--no-deps", requirement, cwd=perdure.folder)
    [packages] = folder.glob("lib/*/site-packages")
    # Python reads no .pth file in a folder added this way, so the checkout stays out of reach.
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    paths = sh(python, "-c", "import sys; print(*sys.path, sep='\\n')", cwd=perdure.folder)
    assert str(ROOT) not in paths.splitlines() and (packages / "perdure").is_dir()
    perdure.command = (str(folder / "bin" / "perdure"),)


async def test_from_a_wheel_twice(perdure, source, tmp_path):
    sh(sys.executable, "-m", "pip", "wheel", "--no-deps", source, cwd=tmp_path)
    [wheel] = tmp_path.glob("*.whl")
    files = {
        str(path.relative_to(source)) for path in source.glob("perdure/**/*") if path.is_file()
    }
    assert "perdure/py.typed" in files <= set(zipfile.ZipFile(wheel).namelist())
    install(wheel, perdure, tmp_path / "venv")
    perdure.env = own_home(tmp_path / ".perdure") | {"PERDURE_HOME": None}
    for options in (["--yes"], []):  # with no terminal, it asks nothing either way
        ended = await perdure("demo", *options)
        assert_paid_once_by_the_second_worker(ended.out)
        assert "scripted" in ended.out and "run `perdure dev`" in ended.out


async def test_from_a_git_url(perdure, source, tmp_path):
    git = ("git", "-c", "user.name=Test", "-c", "user.email=test@localhost")
    for step in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "All"]):
        sh(*git, *step, cwd=source)
    install(f"git+{source.as_uri()}", perdure, tmp_path / "venv")
    assert_paid_once_by_the_second_worker((await perdure("demo", "--yes")).out)
    await assert_the_console_outlives_its_worker(perdure.start("demo", "--web"))


async def test_a_denial_at_the_terminal_and_the_link(perdure, tmp_path):
    demo = perdure.at_terminal("demo", env=own_home(tmp_path / "own"))
    await demo.answer("[l]ater:", "n")
    await demo.answer("Why not?", "")
    await demo.expect("It holds 0 payments", "press Enter")
    ui, run = re.search(r"(http://127\.0\.0\.1:\d+)(/\S+)", demo.text).groups()
    with build_opener(ProxyHandler({})).open(f"{ui}/api/v1{run}") as response:
        assert b"COMPLETED" in response.read()
    demo.press("\r")
    await demo.ended()


async def test_a_demo_that_is_left_leaves_nothing_waiting(perdure, world):
    demo = perdure.at_terminal("demo")
    await demo.answer("[l]ater:", "later")
    await demo.ended(7)
    async with world.connect() as client:
        assert [session.status for session in await client.sessions()] == ["ended"]


async def test_with_a_provider(perdure):
    with FakeProvider(Answer(calls=[Call("refund", {"order": "42"})]), "All done.") as provider:
        ended = await perdure("demo", "--yes", "--model", "openai:fake", env=provider.env)
    assert_paid_once_by_the_second_worker(ended.out)
    assert "All done." in ended.out and "scripted" not in ended.out
