"""A gateway under real uvicorn on loopback, in the test's own event loop."""

import asyncio
import json
import socket
from contextlib import AsyncExitStack, asynccontextmanager, nullcontext

import httpx2
import pytest
import uvicorn

from perdure.gateway import create_app


class _Server(uvicorn.Server):
    def capture_signals(self):
        return nullcontext()


@asynccontextmanager
async def serving(app):
    """The URL of an ASGI app."""
    # By default it drops an idle connection after 5 s, just as a client may be reusing it.
    options = {"log_config": None, "lifespan": "off", "ws": "none", "timeout_keep_alive": 600}
    server = _Server(uvicorn.Config(app, **options))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        task = asyncio.create_task(server.serve([listener]))
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = server.force_exit = True
            await task


class Gateway:
    def __init__(self, client, app, url, stack):
        self.client, self.app, self.url, self._stack = client, app, url, stack

    async def token(self, name, *roles, **labels):
        return await self.client.create_token(name, roles=roles, labels=labels)

    async def caller(self, name, *roles, **labels):
        """An HTTP client with a new token, as in `caller("alice", "user", tenant="acme")`."""
        return await self.http(await self.token(name, *roles, **labels))

    async def http(self, token=None):
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        # With `verify`, each client would spend 20 ms on loading certificates that it never uses.
        options = {"headers": headers, "timeout": 60, "trust_env": False, "verify": False}
        return await self._stack.enter_async_context(
            httpx2.AsyncClient(base_url=self.url, **options)
        )


@asynccontextmanager
async def gateway_on(client, **options):
    app = create_app(client, **options)
    async with serving(app) as url, AsyncExitStack() as stack:
        try:
            yield Gateway(client, app, url, stack)
        finally:
            app.state.service.stopping.set()


@pytest.fixture
def gateway(world):
    """`async with gateway(*agents) as g`: a worker and a gateway. Options go to `create_app`."""

    @asynccontextmanager
    async def run(*served, limits=None, **options):
        async with (
            world.serve(*served, limits=limits) as client,
            gateway_on(client, **options) as g,
        ):
            yield g

    return run


async def frames_of(response):
    """The events of a stream, each as a dict of its fields, with `data` parsed."""
    fields = {}
    async for line in response.aiter_lines():
        if line and not line.startswith(":"):
            name, _, value = line.partition(": ")
            fields[name] = json.loads(value) if name == "data" else value
        elif not line and fields:
            yield fields
            fields = {}
