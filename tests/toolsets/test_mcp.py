import asyncio
import importlib
import json
import sys
from contextlib import aclosing

import httpx
import httpx2
import psutil
import pytest
from mcp.shared.exceptions import MCPError

from perdure.core.errors import ConfigurationError, InputRefused, OutcomeUnknown, PerdureError
from perdure.core.safety.lost_requests import may_have_taken_effect
from perdure.observability import redaction
from perdure.toolsets.mcp import MCPServer
from perdure.toolsets.mcp.delivery import Delivery
from tests.tools.harness import call, is_gone, until, verdict
from tests.toolsets.mcp_server import NOTES, TOOLS, Rig

NAMES = sorted(tool["name"] for tool in TOOLS)
ALWAYS = 1e-9


@pytest.fixture
def rig(tmp_path):
    with Rig(tmp_path) as rig:
        yield rig


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    with Rig(tmp_path_factory.mktemp("mcp")) as rig:
        rig.start_http()
        yield rig


@pytest.fixture
def shared(running):
    """An HTTP server for tests that do not kill it."""
    for file in running.folder.iterdir():
        file.unlink()
    return running


async def tools_of(server):
    return {tool.name: tool for tool in await server.tools()}


@pytest.mark.parametrize("kind", ["stdio", "http", "legacy http"])
async def test_a_killed_server_is_reconnected_and_nothing_is_sent_twice(rig, kind):
    restart = (lambda: None) if kind == "stdio" else rig.start_http
    rig.set("legacy", "on" if "legacy" in kind else "")
    restart()
    server = MCPServer.stdio(*rig.command) if kind == "stdio" else MCPServer.http(rig.url)
    async with aclosing(server):
        tools = await tools_of(server)
        with pytest.raises(OutcomeUnknown, match="Check whether it took effect"):
            await call(tools["append_and_die"], {"text": "a"})
        rig.kill()
        restart()
        await call(tools["append"], {"text": "b"})
        rig.kill()
        restart()
        await call(tools["append"], {"text": "c"})
    assert rig.ledger == ["a", "b", "c"]


async def test_while_a_server_is_down(rig):
    rig.start_http()
    async with aclosing(MCPServer.http(rig.url, refresh=ALWAYS)) as server:
        tools = await tools_of(server)
        rig.kill()
        assert await tools_of(server) == tools
        with pytest.raises(PerdureError, match="append was not called") as caught:
            await call(tools["append"], {"text": "a"})
        assert not may_have_taken_effect(caught.value)


async def test_a_refused_connection_is_plain_even_while_another_call_is_under_way(rig):
    rig.start_http()
    async with aclosing(MCPServer.http(rig.url)) as server:
        tools = await tools_of(server)
        async with server._channel().client():  # a connection in use is not checked first
            rig.kill()
            with pytest.raises(PerdureError, match="append was not called") as caught:
                await call(tools["append"], {"text": "a"})
    assert not may_have_taken_effect(caught.value)


async def test_a_server_that_does_not_start_in_time_leaves_no_doubt():
    server = MCPServer.stdio(
        sys.executable, "-c", "import sys; sys.stdin.read()", connect_timeout=0.3
    )
    async with aclosing(server):
        with pytest.raises(PerdureError, match="in time; append was not called") as caught:
            await server._call("append", {}, None)
    assert not may_have_taken_effect(caught.value)


async def test_a_stdio_server_gets_none_of_the_workers_secrets(rig, monkeypatch):
    monkeypatch.setenv("DATABASE_URL", "planted")
    async with aclosing(MCPServer.stdio(*rig.command, env={"NOTES_TOKEN": "named"})) as server:
        await server.tools()
        environment = psutil.Process(rig.pid).environ()
    assert environment["NOTES_TOKEN"] == "named" and "planted" not in environment.values()


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        (["./no-such-server"], "No such file"),
        ([sys.executable, "-c", "pass"], "Connection closed"),
        ([sys.executable, "-c", "import sys; sys.stdin.read()"], "did not answer in time"),
    ],
)
async def test_a_server_that_never_answered(command, cause):
    server = MCPServer.stdio(*command, connect_timeout=0.3 if "time" in cause else 30)
    async with aclosing(server):
        for _ in range(2):
            with pytest.raises(PerdureError, match=f"cannot be reached.*{cause}.*Check its"):
                await server.tools()


def test_one_process_serves_all_calls_and_another_loop_gets_a_new_one(rig):
    server = MCPServer.stdio(*rig.command)

    async def work():
        async with aclosing(server):
            # In the second loop this may give the old list before the new process has started.
            tools = await tools_of(server)
            rig.set("release", "")
            expected = len(rig.ledger) + 5
            slow = [call(tools["append_and_wait"], {"text": str(n)}) for n in range(5)]
            calls = asyncio.gather(*slow)
            await until(lambda: len(rig.ledger) == expected)
            rig.set("release")
            assert [outcome.text for outcome in await calls] == list("01234")
        assert is_gone(rig.pid)

    for loops in (1, 2):
        asyncio.run(work())
        assert len(rig.pids) == loops


async def test_a_timeout_or_an_interrupt_spares_other_calls(shared):
    server = MCPServer.http(shared.url, prefix="x_")
    hasty = MCPServer.http(shared.url, overrides={"append_and_wait": {"timeout": 0.5}})
    async with aclosing(server), aclosing(hasty):
        wait = (await tools_of(server))["x_append_and_wait"]
        first, second = (asyncio.create_task(call(wait, {"text": text})) for text in "ab")
        await until(lambda: len(shared.ledger) == 2)
        first.cancel()
        with pytest.raises(OutcomeUnknown, match="did not answer in time"):
            await call((await tools_of(hasty))["append_and_wait"], {"text": "c"})
        shared.set("release")
        assert (await second).text == "b" and first.cancelled()
    assert len(shared.ledger) == len(set(shared.ledger))


async def test_kinds_of_failure(shared):
    async with aclosing(MCPServer.http(shared.url)) as server:
        tools = await tools_of(server)
        failed = await call(tools["append_and_fail"], {"text": "a"})
        assert (failed.state, failed.text, shared.ledger) == ("error", "a", ["a"])
        with pytest.raises(PerdureError, match=r"refused refuse: .*not like that"):
            await call(tools["refuse"], {})
        for input in ({"text": 1}, {"text": "\ud800"}):
            with pytest.raises(InputRefused):
                await call(tools["append"], input)
        shared.set("status", "504")
        with pytest.raises(OutcomeUnknown, match="HTTP status 504"):
            await call(tools["append"], {"text": "b"})


async def test_a_call_that_is_turned_away_was_not_called_and_one_beside_it_goes_on(shared):
    async with aclosing(MCPServer.http(shared.url)) as server:
        tools = await tools_of(server)
        slow = asyncio.create_task(call(tools["append_and_wait"], {"text": "slow"}))
        await until(lambda: shared.ledger)
        for status in (400, 401, 403, 404, 413, 429, 408, 409, 500):
            shared.set("status", str(status))
            with pytest.raises(PerdureError, match=f"HTTP status {status}") as caught:
                await call(tools["append"], {"text": "a"})
            is_unknown = status in (408, 409, 500)
            assert may_have_taken_effect(caught.value) == is_unknown
            assert ("append was not called" in str(caught.value)) != is_unknown
        shared.set("release")
        assert (await slow).text == "slow"


@pytest.mark.parametrize(("status", "message"), [(303, "See other"), (400, "The ledger failed")])
def test_an_answer_that_may_follow_a_run_does_not_rule_it_out(status, message):
    assert not Delivery([status]).rules_out_a_run(MCPError(-32603, message))


async def test_a_refusal_of_a_second_sending_does_not_clear_the_first(shared):
    class Retrying(httpx2.Auth):
        def auth_flow(self, request):
            if (yield request).status_code == 502:
                shared.set("status", "429")
                yield request

    shared.set("status", "502")
    async with aclosing(MCPServer.http(shared.url, auth=Retrying())) as server:
        with pytest.raises(OutcomeUnknown, match="HTTP status 429"):
            await call((await tools_of(server))["append"], {"text": "a"})


@pytest.mark.parametrize(
    ("pages", "names"),
    [
        ({"first": ["ab", "x"], "x": ["ab", "x"]}, "ab"),
        ({"first": ["a", "x"], "x": ["b", "y"], "y": ["a", "x"]}, "ab"),
        ({"first": ["a", ""], "": ["b", None]}, "ab"),
        ({"first": ["a", ""], "": ["a", ""]}, "a"),
        ({"first": ["a", ""]}, "a"),
        ({"first": ["a", "x"], "x": ["", "y"], "y": ["ab", None]}, "ab"),
        ({"first": ["a", "x"], "x": ["", "y"], "y": ["", "x"]}, "a"),
    ],
    ids=["repeats", "circles", "empty cursor", "ignores it", "refuses it", "gap", "endless gap"],
)
async def test_every_page_is_read_once(shared, pages, names):
    shared.set("pages", json.dumps(pages))
    async with aclosing(MCPServer.http(shared.url)) as server:
        assert list(await tools_of(server)) == list(names)


@pytest.mark.parametrize("legacy", ["", "on"])
async def test_instructions_are_passed_on_as_the_servers_word(shared, legacy):
    shared.set("legacy", legacy)
    async with aclosing(MCPServer.http(shared.url, prefix="x_", include=["put"])) as server:
        heading, notes = (await server.instructions(None)).splitlines()
    assert heading.startswith("The server that provides x_put has") and notes == NOTES


@pytest.mark.parametrize("options", [{"instructions": False}, {"include": []}])
async def test_instructions_are_left_out_if_unwanted_or_about_no_tool(shared, options):
    async with aclosing(MCPServer.http(shared.url, **options)) as server:
        assert await server.instructions(None) == ""


def renewing(way, rig):
    """The options of a server whose client follows the rig's token."""

    def headers():
        return {"Authorization": f"Bearer {rig.get('token')}"}

    async def async_headers():
        return headers()

    package = httpx if way == "httpx" else httpx2

    class Renewing(package.Auth):
        token = "none"

        async def async_auth_flow(self, request):
            request.headers["Authorization"] = f"Bearer {self.token}"
            if (yield request).status_code == 401:
                answer = yield package.Request("POST", rig.url.replace("/mcp", "/token"))
                self.token = (await answer.aread()).decode()
                request.headers["Authorization"] = f"Bearer {self.token}"
                yield request

    functions = {"function": headers, "async function": async_headers}
    return {"headers": functions[way]} if way in functions else {"auth": Renewing()}


@pytest.mark.parametrize("way", ["function", "async function", "httpx2", "httpx"])
async def test_a_token_is_renewed_and_stays_masked(shared, way):
    old, new = (f"{way.replace(' ', '-')}-{age}-hush" for age in ("old", "new"))
    shared.set("token", old)
    async with aclosing(MCPServer.http(shared.url, **renewing(way, shared))) as server:
        tools = await tools_of(server)
        async with server._channel().client():  # so that the call itself meets the new token
            shared.set("token", new)
            failed = await call(tools["append_and_fail"], {"text": f"{old} {new}"})
            shared.set("token", "a-third-token")
            shared.set("status", "403")
            with pytest.raises(PerdureError, match=r"status 403.* append was not called"):
                await call(tools["append"], {"text": "a"})
    assert failed.text == "*** ***" and len(shared.ledger) == 1


async def test_a_failure_to_get_a_token_fails_only_its_own_call(shared):
    given = [{}]

    def headers():
        return given[0]

    async with aclosing(MCPServer.http(shared.url, headers)) as server:
        tools = await tools_of(server)
        slow = asyncio.create_task(call(tools["append_and_wait"], {"text": "slow"}))
        await until(lambda: shared.ledger)
        for broken, cause in [([], "IndexError"), ([{"A": "b\n"}], "one line"), ([None], "a dict")]:
            given[:] = broken
            with pytest.raises(PerdureError, match=f"{cause}.*append was not called") as caught:
                await call(tools["append"], {"text": "a"})
            assert not may_have_taken_effect(caught.value)
        given[:] = [{}]
        shared.set("release")
        assert (await slow).text == "slow"
    given.clear()
    async with aclosing(MCPServer.http(shared.url, headers)) as server:
        with pytest.raises(PerdureError, match="getting its credentials raised IndexError"):
            await server.tools()


def test_renewed_tokens_do_not_pile_up_and_one_in_use_stays_masked(monkeypatch):
    monkeypatch.setattr(redaction, "_renewed", type(redaction._renewed)())
    monkeypatch.setattr(redaction, "_MOST_RENEWED", 3)
    for number in range(10):
        redaction.keep_renewed_secret("long-lived")
        redaction.keep_renewed_secret(f"passing-{number}")
    assert redaction.redact("long-lived passing-9 passing-0") == "*** *** passing-0"


@pytest.mark.parametrize("options", [{"auth": "token"}, {"headers": "token"}])
def test_bad_credentials(options):
    with pytest.raises(ConfigurationError, match=r"a str\. Give a"):
        MCPServer.http("http://127.0.0.1:9/mcp", **options)


@pytest.mark.parametrize(
    ("options", "echo", "put"),
    [
        ({}, ("ask", False, False), ("ask", False, False)),
        ({"trusted": True}, ("allow", True, True), ("ask", False, True)),
        (
            {"trusted": True, "overrides": {"echo": {"read_only": False}}},
            ("ask", False, False),
            ("ask", False, True),
        ),
    ],
)
async def test_hints_count_only_when_trusted(shared, options, echo, put):
    async with aclosing(MCPServer.http(shared.url, include=["echo", "put"], **options)) as server:
        traits = [
            (await verdict(tool, {"text": ""}), tool.is_concurrency_safe, tool.is_idempotent)
            for tool in await server.tools()
        ]
    assert traits == [echo, put]


async def test_the_list_is_cached_and_refreshed(shared, monkeypatch):
    # Otherwise a refresh that a busy machine delays gives the old list, as it is meant to.
    monkeypatch.setattr("perdure.toolsets.mcp.server._LISTING_TIMEOUT", 60)
    cached = MCPServer.http(shared.url, refresh=600)
    fresh = MCPServer.http(shared.url, refresh=ALWAYS)
    async with aclosing(cached), aclosing(fresh):
        assert list(await tools_of(cached)) == list(await tools_of(fresh)) == NAMES
        shared.offer("zebra", "aardvark")
        assert list(await tools_of(fresh)) == ["aardvark", *NAMES, "zebra"]
        assert list(await tools_of(cached)) == NAMES


async def test_odd_names_are_made_portable_and_bad_schemas_skipped(shared):
    odd = ["a.b", "a/b", "a_b", "x" * 100, "x" * 101]
    schemas = [
        {"type": "string"},
        {},
        {"type": "object", "properties": {"a": {"type": "nonsense"}}},
        {"type": "object", "properties": {"a": {"$ref": "#/$defs/missing"}}},
    ]
    linked = {"type": "object", "properties": {"a": {"$ref": "#/$defs/a"}}, "$defs": {"a": {}}}
    bad = [{"name": f"bad{n}", "inputSchema": schema} for n, schema in enumerate(schemas)]
    shared.offer(*odd, *bad, {"name": "z", "inputSchema": linked})
    async with aclosing(MCPServer.http(shared.url)) as server:
        extra = [tool for tool in await server.tools() if tool.name not in NAMES]
        assert [(await call(tool, {})).text for tool in extra] == [*odd, "z"]


async def test_content(shared):
    content = [
        {"type": "text", "text": "a"},
        {"type": "resource", "resource": {"uri": "note://b", "text": "b"}},
        {"type": "resource_link", "uri": "note://c", "name": "c"},
        {"type": "image", "data": "aQ==", "mimeType": "image/png"},
        {"type": "audio", "data": "YQ==", "mimeType": "audio/wav"},
        {"type": "resource", "resource": {"uri": "note://d", "blob": "ZA=="}},
    ]
    async with aclosing(MCPServer.http(shared.url)) as server:
        reply = (await tools_of(server))["reply"]
        mixed = await call(reply, {"content": content, "structuredContent": {"n": 1}})
        bare = await call(reply, {"content": [], "structuredContent": {"n": 1}})
    assert mixed.text == 'a\n[Resource note://b]\nb\n[Resource c: note://c]{"n": 1}'
    assert [(block.source.media_type, block.source.data) for block in mixed.output[1:-1]] == [
        ("image/png", "aQ=="),
        ("audio/wav", "YQ=="),
        ("application/octet-stream", "ZA=="),
    ]
    assert (bare.text, mixed.metadata) == ('{"n": 1}', {"structured_content": {"n": 1}})


async def test_credentials_are_sent_but_never_shown(shared):
    shared.set("token", "hush-token")
    right = MCPServer.http(shared.url, {"Authorization": "Bearer hush-token"})
    wrong = MCPServer.http(shared.url.replace("//", "//me:hush@") + "?key=hush")
    async with aclosing(right), aclosing(wrong):
        failed = await call((await tools_of(right))["append_and_fail"], {"text": "no hush-token"})
        with pytest.raises(PerdureError, match="HTTP status 401") as caught:
            await wrong.tools()
    assert failed.text == "no ***"
    assert "hush" not in f"{caught.value} {wrong!r}"


@pytest.mark.parametrize(
    "options",
    [{"prefix": "a."}, {"include": "a"}, {"timeout": 0}, {"overrides": {"a": {"readonly": True}}}],
)
def test_bad_options(options):
    with pytest.raises(ConfigurationError):
        MCPServer.stdio("server", **options)


def test_without_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "mcp", None)
    monkeypatch.delitem(sys.modules, "perdure.toolsets.mcp")
    with pytest.raises(ConfigurationError, match=r"pip install '\.\[mcp\]'"):
        importlib.import_module("perdure.toolsets.mcp")
