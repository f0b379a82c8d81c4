"""Running workers: for `worker`, `serve` and `dev`, and behind `run` and `chat`."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import NoReturn, TypeVar

from perdure.cli.process.app_loading import App
from perdure.cli.process.garbage_collector import tune_garbage_collector
from perdure.cli.process.live_workers import live_workers
from perdure.cli.process.trace_export import export_traces
from perdure.client import Client
from perdure.core.errors import ServerUnavailable
from perdure.plumbing.background import first_of
from perdure.worker import Worker

T = TypeVar("T")


async def work(app: App, grace: float) -> None:
    export_traces()
    async with await Client.connect() as client:
        await run_worker(client, app, grace)


async def run_worker(client: Client, app: App, grace: float) -> None:
    """Serve the app until SIGTERM or Ctrl-C."""
    worker = Worker(client, app.served, grace=grace)
    tune_garbage_collector()
    await worker.run()


async def with_worker(client: Client, app: App, job: Callable[[], Awaitable[T]]) -> T:
    """Do a job, and serve the app meanwhile unless another worker has the queue.

    Joining that one would mean taking other people's replies, whose agents or store it may lack.
    """
    export_traces()
    if await live_workers(client.temporal, client.task_queue):
        return await first_of(job(), _stand_by(client, app))
    async with Worker(client, app.served, grace=5):
        return await job()


async def _stand_by(client: Client, app: App) -> NoReturn:
    while True:
        await asyncio.sleep(1)
        with suppress(ServerUnavailable):
            if not await live_workers(client.temporal, client.task_queue):
                async with Worker(client, app.served, grace=5):
                    await asyncio.Future()
