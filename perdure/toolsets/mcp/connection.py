"""Keeping a live connection to a server."""

import asyncio
import contextvars
import math
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any

import anyio
import httpx2
import mcp_types as wire
from mcp import Client
from mcp.client import Transport
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.exceptions import MCPError

from perdure import Limits
from perdure.extending import clip, describe
from perdure.toolsets.mcp.credentials import Credentials, CredentialsFailed
from perdure.toolsets.mcp.delivery import Watched
from perdure.toolsets.mcp.listing import drop_malformed

Opener = Callable[[], Transport]


class Channel:
    """One event loop's connection, shared by its calls and replaced when it is found dead."""

    def __init__(self, opener: Opener, timeout: float) -> None:
        self.listing: asyncio.Task[str] | None = None
        self._opener, self._timeout = opener, timeout
        self._link: _Link | None = None
        self._checking = asyncio.Lock()
        self._users = 0
        self._closed = False

    @asynccontextmanager
    async def client(self) -> AsyncIterator[Client]:
        async with self._checking:
            if self._closed:
                raise ConnectionError("the connection was closed")
            # A call that fails on a dead connection cannot be told from one that killed the
            # server, so check first. One that is in use is left alone: it may only be busy.
            if self._link and not self._users and not await self._link.answers():
                await self._link.close()
                self._link = None
            link = self._link = self._link or _Link(self._opener, self._timeout)
            self._users += 1
        try:
            yield await link.client()
        finally:
            self._users -= 1

    async def close(self) -> None:
        self._closed = True
        if self.listing:
            self.listing.cancel()
            await asyncio.wait([self.listing])
        async with self._checking:
            if self._link:
                await self._link.close()


class _Link:
    """One connection. The SDK must be entered and left in one task, so it has its own."""

    def __init__(self, opener: Opener, timeout: float) -> None:
        self._timeout = timeout
        self._client: Client | None = None
        self._failure: Exception = TimeoutError()
        self._settled = asyncio.Event()
        self._scope = anyio.CancelScope(deadline=anyio.current_time() + timeout)
        self._task = asyncio.create_task(self._hold(opener), context=contextvars.Context())
        self._task.add_done_callback(lambda _: self._settled.set())

    async def _hold(self, opener: Opener) -> None:
        try:
            with self._scope:
                async with Client(
                    opener(), cache=None, validate_tool_results=False, middleware=[drop_malformed]
                ) as client:
                    self._client, self._scope.deadline = client, math.inf
                    self._settled.set()
                    await anyio.sleep_forever()
        except Exception as error:
            self._failure = error
        finally:
            self._client = None

    async def client(self) -> Client:
        await self._settled.wait()
        if self._client is None:
            raise self._failure
        return self._client

    async def answers(self) -> bool:
        with suppress(Exception):
            session = (await self.client()).session
            try:
                async with asyncio.timeout(self._timeout):
                    if session.discover_result and session.protocol_version:
                        await session.send_discover(session.protocol_version)
                    else:  # a server from before the protocol dropped `ping`
                        await session.send_ping()
            except MCPError as error:
                return error.code == wire.METHOD_NOT_FOUND
            return True
        return False

    async def close(self) -> None:
        self._scope.cancel()
        await asyncio.wait([self._task])


@asynccontextmanager
async def http_transport(url: str, credentials: Credentials) -> AsyncIterator[Any]:
    statuses: list[int] = []

    async def note(response: httpx2.Response) -> None:
        statuses[:] = [response.status_code] if response.is_error else []

    auth = Watched(credentials)
    http = httpx2.AsyncClient(auth=auth, timeout=None, event_hooks={"response": [note]})
    transport = streamable_http_client(
        url,
        http_client=http,
        max_sse_event_size=Limits().tool_output_bytes,
        keep_open_on_network_error=True,
    )
    try:
        async with http, transport as streams:
            yield streams
    except Exception:
        if statuses:  # the SDK's message leaves the status out
            raise ConnectionError(f"HTTP status {statuses[0]}") from None
        raise


def cause_of(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error.__cause__, CredentialsFailed):
        return clip(str(error.__cause__), 500)
    if type(error) is TimeoutError:
        return "it did not answer in time"
    return clip(describe(error), 500)
