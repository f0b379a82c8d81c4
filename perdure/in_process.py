"""Everything in one process."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any

from perdure import settings
from perdure.agent import Agent
from perdure.client import Client
from perdure.client.connection import temporal_settings
from perdure.core.records.limits import Limits
from perdure.embedded.server import embedded_server
from perdure.worker import Worker


@asynccontextmanager
async def local(
    *agents: Agent,
    home: settings.Directory | None = None,
    store: str | None = None,
    task_queue: str | None = None,
    limits: Limits | None = None,
    **worker_options: Any,
) -> AsyncIterator[Client]:
    """A client, with a worker for `agents`, and the embedded server if no address is set.

    Replies that are open on leaving stay open, and go on the next time.
    """
    async with (
        connected(home=home, store=store, task_queue=task_queue, limits=limits) as client,
        Worker(client, agents, **{"grace": 5} | worker_options),
    ):
        yield client


@asynccontextmanager
async def connected(
    home: settings.Directory | None = None, **options: Any
) -> AsyncIterator[Client]:
    """A client, and the embedded server if no address is set."""
    async with AsyncExitStack() as stack:
        config, address = temporal_settings(), None
        if not config.get("target_host"):
            server = embedded_server(home, config.get("namespace") or "default")
            address = (await stack.enter_async_context(server)).address
        yield await stack.enter_async_context(await Client.connect(address, home=home, **options))
