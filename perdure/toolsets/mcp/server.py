"""A server as a toolset: its list of tools, and what a failed call means."""

import asyncio
import math
import time
from collections.abc import Collection, Mapping, Sequence
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Self, TypedDict, Unpack
from urllib.parse import parse_qsl, unquote, urlsplit

import mcp_types as wire
from mcp import StdioServerParameters, stdio_client
from mcp.shared.exceptions import MCPError, SessionNotFoundError

from perdure import (
    ConfigurationError,
    Json,
    OutcomeUnknown,
    PerdureError,
    Tool,
    ToolOptions,
    Toolset,
)
from perdure.extending import CREDENTIAL_NAME, PORTABLE_NAME, keep_secret, log, seconds
from perdure.toolsets.mcp.connection import (
    Channel,
    Opener,
    cause_of,
    http_transport,
    never_connected,
)
from perdure.toolsets.mcp.listing import list_tools
from perdure.toolsets.mcp.tool import RemoteTool, portable

_LISTING_TIMEOUT = 2.0
# Besides servers, the SDK uses these codes: for a lost or garbled answer, or a gateway's error.
_INCONCLUSIVE = {
    wire.CONNECTION_CLOSED,
    wire.REQUEST_TIMEOUT,
    wire.PARSE_ERROR,
    wire.INTERNAL_ERROR,
    wire.INVALID_REQUEST,
}


class ServerOptions(TypedDict, total=False):
    """The keyword options of `stdio` and `http`, which `MCPServer` describes."""

    trusted: bool
    prefix: str
    include: Collection[str] | None
    overrides: Mapping[str, ToolOptions] | None
    timeout: timedelta | float | None
    connect_timeout: timedelta | float
    refresh: timedelta | float


class MCPServer(Toolset):
    """An MCP server's tools. Make one with `stdio` or `http`; it connects when first used.

    Args:
        trusted: Believe the server when it calls a tool read-only or idempotent.
        prefix: Goes before each tool's name.
        include: Offer only these tools, named as the server names them.
        overrides: Options for single tools, named likewise. They outrank the server's hints.
        timeout: How long a call may take.
        connect_timeout: How long the server may take to start, or to list its tools.
        refresh: How long a list of tools is used before it is fetched again.
    """

    def __init__(
        self,
        label: str,
        opener: Opener,
        *,
        trusted: bool = False,
        prefix: str = "",
        include: Collection[str] | None = None,
        overrides: Mapping[str, ToolOptions] | None = None,
        timeout: timedelta | float | None = 300,
        connect_timeout: timedelta | float = 30,
        refresh: timedelta | float = 10,
    ) -> None:
        if prefix and not (PORTABLE_NAME.fullmatch(prefix) and len(prefix) <= 32):
            raise ConfigurationError(f"prefix is {prefix!r}. Use up to 32 of A-Z, a-z, 0-9, _, -.")
        if isinstance(include, str):
            raise ConfigurationError(f"include is {include!r}. Give a list of tool names.")
        self.label, self.trusted, self.prefix, self.include = label, trusted, prefix, include
        self.overrides = dict(overrides or {})
        for name, options in self.overrides.items():
            Tool(portable(name), "", {}, **options)  # a mistake shows now, not as a skipped tool
        self.timeout = seconds(timeout, "timeout")
        self._connect_timeout = seconds(connect_timeout, "connect_timeout") or math.inf
        self._refresh = seconds(refresh, "refresh") or math.inf
        self._opener = opener
        self._channels: dict[asyncio.AbstractEventLoop, Channel] = {}
        self._listed: list[wire.Tool] | None = None
        self._tools: tuple[Tool, ...] = ()
        self._fresh_until = -math.inf

    @classmethod
    def stdio(
        cls,
        command: str | Path,
        *args: str | Path,
        env: Mapping[str, str] | None = None,
        cwd: str | Path | None = None,
        **options: Unpack[ServerOptions],
    ) -> Self:
        """A server that the worker starts. Besides `env` it inherits little more than PATH."""
        for name, value in (env or {}).items():
            if CREDENTIAL_NAME.search(name):
                keep_secret(value)
        launch = StdioServerParameters(
            command=str(command), args=list(map(str, args)), env=dict(env or {}), cwd=cwd
        )
        return cls(str(command), partial(stdio_client, launch), **options)

    @classmethod
    def http(
        cls, url: str, headers: Mapping[str, str] | None = None, **options: Unpack[ServerOptions]
    ) -> Self:
        """A server that speaks streamable HTTP."""
        parts, headers = urlsplit(url), dict(headers or {})
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise ConfigurationError("An MCP server's URL must begin with http:// or https://.")
        if not all(isinstance(value, str) and value.isprintable() for value in headers.values()):
            raise ConfigurationError("A header of an MCP server is not one line of text. Mend it.")
        query = [value for _, value in parse_qsl(parts.query)]
        for secret in (parts.username, parts.password, parts.query, *query, *headers.values()):
            for form in (secret, unquote(secret), secret.rpartition(" ")[2]) if secret else ():
                keep_secret(form)
        label = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}"  # even a path may hold a key
        return cls(label, partial(http_transport, url, headers), **options)

    def __repr__(self) -> str:
        return f"<MCPServer {self.label}>"

    async def tools(self) -> Sequence[Tool]:
        """The server's tools. If it is slow or down, those that it listed last."""
        if self._listed is not None and time.monotonic() < self._fresh_until:
            return self._tools
        channel = self._channel()
        if channel.listing is None or channel.listing.done():
            channel.listing = asyncio.create_task(self._fetch(channel))
        elif self._listed is not None:
            return self._tools
        # With a list to fall back on, a slow server does not hold up the reply.
        listing, timeout = channel.listing, None if self._listed is None else _LISTING_TIMEOUT
        await asyncio.wait([listing], timeout=timeout)
        if self._listed is None:
            raise self._unreachable("it was closed" if listing.cancelled() else listing.result())
        return self._tools

    async def aclose(self) -> None:
        """Close this event loop's connection. The next use opens another."""
        self._fresh_until = -math.inf
        if channel := self._channels.pop(asyncio.get_running_loop(), None):
            await channel.close()

    async def _call(self, name: str, input: Json, timeout: float | None) -> wire.CallToolResult:
        sent = False
        try:
            async with self._channel().client() as client, asyncio.timeout(timeout):
                sent = True
                return await client.call_tool(name, input)
        except Exception as error:
            failure = self._failure(name, error, sent=sent and not never_connected(error))
        # Raised out here, it has no timeout or lost connection as its context, which the runtime
        # would take for a sign that the call may have arrived.
        raise failure

    def _failure(self, name: str, error: Exception, *, sent: bool) -> PerdureError:
        if not sent:
            return self._unreachable(f"{cause_of(error)}; {name} was not called")
        answered = isinstance(error, MCPError) and error.code not in _INCONCLUSIVE
        if answered or isinstance(error, SessionNotFoundError):
            return PerdureError(f"{self.label} refused {name}: {cause_of(error)}")
        return OutcomeUnknown(
            f"{name} was sent to {self.label}, but no result came back ({cause_of(error)}). "
            "Check whether it took effect before calling it again."
        )

    def _channel(self) -> Channel:
        loop = asyncio.get_running_loop()
        if loop not in self._channels:
            self._channels[loop] = Channel(self._opener, self._connect_timeout)
        return self._channels[loop]

    def _unreachable(self, cause: str) -> PerdureError:
        return PerdureError(
            f"The MCP server {self.label} cannot be reached ({cause}). "
            "Check its command or URL and its credentials, and read its log."
        )

    async def _fetch(self, channel: Channel) -> str:
        """Bring the tools up to date, or say why not."""
        try:
            async with channel.client() as client, asyncio.timeout(self._connect_timeout):
                listed = await list_tools(client)
        except Exception as error:
            log().warning("MCP server unreachable", server=self.label, cause=cause_of(error))
            return cause_of(error)
        finally:
            self._fresh_until = time.monotonic() + self._refresh
        if listed != self._listed:
            self._tools, self._listed = self._adopt(listed), listed
        return ""

    def _adopt(self, listed: list[wire.Tool]) -> tuple[Tool, ...]:
        tools: dict[str, Tool] = {}
        for spec in listed:
            if self.include is None or spec.name in self.include:
                try:
                    tool = RemoteTool(spec, self.prefix, self._options(spec), self._call)
                    tools.setdefault(tool.name, tool)
                except Exception as error:
                    log().warning("MCP tool skipped", tool=spec.name, cause=cause_of(error))
        if absent := {*(self.include or ()), *self.overrides} - {spec.name for spec in listed}:
            log().warning("MCP server lacks tools", server=self.label, tools=sorted(absent))
        return tuple(tools.values())

    def _options(self, spec: wire.Tool) -> ToolOptions:
        options: ToolOptions = {"timeout": self.timeout}
        if self.trusted and (hints := spec.annotations):
            options["read_only"] = bool(hints.read_only_hint)
            if hints.idempotent_hint:
                options["idempotent"] = True
        return options | self.overrides.get(spec.name, {})
