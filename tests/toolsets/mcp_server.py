"""A real MCP server for tests, and `Rig`, which sets it up and watches it.

    python mcp_server.py FOLDER [PORT]

It serves stdio, or HTTP on loopback if given a port. All its state is in FOLDER, so it outlives a
kill: `ledger`, `pids`, and the switches that `Rig` writes.
"""

import asyncio
import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import mcp_types as wire
import psutil
import uvicorn
from mcp.server import Server
from mcp.server.stdio import stdio_server
from mcp.shared.exceptions import MCPError

PAGE = 3
NOTES = "Append one line at a time."
TEXT = {"type": "object", "properties": {"text": {"type": "string"}}, "required": ["text"]}
ANYTHING = {"type": "object"}
TOOLS = [
    {"name": "append", "inputSchema": TEXT},
    {"name": "append_and_wait", "inputSchema": TEXT},
    {"name": "append_and_die", "inputSchema": TEXT},
    {"name": "append_and_fail", "inputSchema": TEXT},
    {"name": "put", "inputSchema": TEXT, "annotations": {"idempotentHint": True}},
    {"name": "echo", "inputSchema": TEXT, "annotations": {"readOnlyHint": True}},
    {"name": "reply", "inputSchema": ANYTHING, "description": "Its input is its result."},
    {"name": "refuse", "inputSchema": ANYTHING},
]


class Rig:
    """The folder of one server. As a context manager, it kills the HTTP server that it started."""

    def __init__(self, folder):
        self.folder = Path(folder)
        self.command = [sys.executable, __file__, str(folder)]
        self.port = self._process = None

    def __enter__(self):
        return self

    def __exit__(self, *error):
        if self._process:
            self._process.kill()
            self._process.wait()

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}/mcp"

    @property
    def pid(self):
        return self.pids[-1]

    @property
    def pids(self):
        """Those of all the servers that have started here, oldest first."""
        return [int(pid) for pid in self.get("pids").split()]

    @property
    def ledger(self):
        return self.get("ledger").splitlines()

    def get(self, name):
        path = self.folder / name
        return path.read_text() if path.exists() else ""

    def set(self, name, value="on"):
        """Switches: `release`, `broken`, `pages` and, for HTTP, `legacy`, `token` and `status`."""
        draft = self.folder / f"{name}.{os.getpid()}"
        draft.write_text(value)
        draft.replace(self.folder / name)

    def offer(self, *tools):
        """List these too: names, or definitions as on the wire. Each answers with its own name."""
        specs = [{"name": t, "inputSchema": ANYTHING} if isinstance(t, str) else t for t in tools]
        self.set("extra", json.dumps(specs))

    def start_http(self):
        """Start, or start again on the same port. Returns once the server listens."""
        from tests.support.forking import Forked  # as a script, this file cannot import `tests`

        arguments = [__file__, self.folder, str(self.port or 0)]
        self._process = Forked(arguments, stdout=subprocess.PIPE)
        with self._process.stdout as output:
            self.port = int(output.readline())

    def kill(self):
        if self._process:
            self.__exit__()
        else:
            with suppress(psutil.NoSuchProcess):
                psutil.Process(self.pid).kill()


def build(rig):
    async def call_tool(ctx, params):
        name, input = params.name, params.arguments or {}
        if name.startswith("append") or name == "put":
            with (rig.folder / "ledger").open("a") as ledger:
                print(input["text"], file=ledger)
        is_slow = name == "append_and_wait" or (name == "put" and input["text"] == "slow")
        if name == "append_and_die":
            os.kill(os.getpid(), signal.SIGKILL)
        while is_slow and not rig.get("release"):
            await asyncio.sleep(0.01)
        if name == "refuse":
            raise MCPError(wire.INVALID_PARAMS, "not like that")
        if name == "reply":
            return wire.CallToolResult.model_validate(input)
        content = [wire.TextContent(text=input.get("text", name))]
        return wire.CallToolResult(content=content, is_error=name == "append_and_fail")

    async def list_tools(ctx, params):
        return wire.ListToolsResult(tools=[])

    async def fill_list(ctx, call_next):
        # As middleware, because the SDK does not let a handler list a malformed tool.
        if ctx.method == "server/discover" and rig.get("legacy"):
            raise MCPError(wire.METHOD_NOT_FOUND, "Method not found")
        result = await call_next(ctx)
        if ctx.method != "tools/list":
            return result
        if pages := json.loads(rig.get("pages") or "{}"):  # by cursor: names, and the next cursor
            if (cursor := (ctx.params or {}).get("cursor", "first")) not in pages:
                raise MCPError(wire.INVALID_PARAMS, "Invalid cursor")
            names, following = pages[cursor]
            more = {} if following is None else {"nextCursor": following}
            return result | {"tools": [{"name": n, "inputSchema": ANYTHING} for n in names]} | more
        tools = TOOLS + json.loads(rig.get("extra") or "[]")
        start = int((ctx.params or {}).get("cursor") or 0)
        more = {"nextCursor": str(start + PAGE)} if start + PAGE < len(tools) else {}
        return result | {"tools": tools[start : start + PAGE]} | more

    server = Server("rig", instructions=NOTES, on_list_tools=list_tools, on_call_tool=call_tool)
    server.middleware.append(fill_list)
    return server


async def serve_stdio(server):
    async with stdio_server() as streams:
        await server.run(*streams, server.create_initialization_options())


def serve_http(server, rig, port):
    app = server.streamable_http_app()

    async def gateway(scope, receive, send):
        headers = dict(scope.get("headers", ()))
        token, status = rig.get("token"), 0
        if scope.get("path") == "/token":
            await send({"type": "http.response.start", "status": 200})
            return await send({"type": "http.response.body", "body": token.encode()})
        if headers and token and headers.get(b"authorization") != f"Bearer {token}".encode():
            status = 401
        elif headers.get(b"mcp-method") == b"tools/call":
            status = int(rig.get("status") or 0)
        if not status:
            return await app(scope, receive, send)
        await send({"type": "http.response.start", "status": status})
        return await send({"type": "http.response.body"})

    listener = socket.create_server(("127.0.0.1", port))
    print(listener.getsockname()[1], flush=True)
    uvicorn.Server(uvicorn.Config(gateway, log_level="critical")).run([listener])


def main(folder, port=None):
    rig = Rig(folder)
    if rig.get("broken"):
        sys.exit(1)
    rig.set("pids", f"{rig.get('pids')} {os.getpid()}")
    if port is None:
        asyncio.run(serve_stdio(build(rig)))
    else:
        serve_http(build(rig), rig, int(port))


if __name__ == "__main__":
    main(*sys.argv[1:])
