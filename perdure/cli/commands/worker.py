"""Running workers: for `worker` and `dev`, and behind `run` and `chat`."""

import asyncio
import signal
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from typing import NoReturn, TypeVar

from perdure import settings
from perdure.cli.process.app_loading import App
from perdure.cli.process.async_helpers import catching, first
from perdure.cli.process.garbage_collector import tune_garbage_collector
from perdure.cli.process.live_workers import live_workers
from perdure.cli.process.trace_export import export_traces
from perdure.cli.terminal.screen import out
from perdure.client import Client
from perdure.client.connection import temporal_settings
from perdure.core.errors import ServerUnavailable
from perdure.embedded.server import embedded_server, is_running
from perdure.log import log
from perdure.worker import Worker

T = TypeVar("T")


async def work(app: App, grace: float, address: str | None = None) -> None:
    export_traces()
    async with await Client.connect(address) as client:
        worker = Worker(client, app.agents.values(), grace=grace)
        tune_garbage_collector()
        await worker.run()


async def dev(app: App | None, grace: float) -> None:
    config, home = temporal_settings(), settings.home()
    async with embedded_server(home, config.get("namespace") or "default") as server:
        out.say(("Temporal  ", "bold"), server.address)
        out.say(("Web UI    ", "bold"), server.ui)
        out.say(("Agents    ", "bold"), ", ".join(app.agents) if app else "none, so no worker runs")
        elsewhere = config.get("target_host")
        if elsewhere and elsewhere.replace("localhost", "127.0.0.1") != server.address:
            log().warning(f"Other commands use {elsewhere} until TEMPORAL_ADDRESS is unset.")
        serving = work(app, grace, server.address) if app else _until_told_to_stop()
        await first(serving, _watch_server(home))


async def with_worker(client: Client, app: App, job: Callable[[], Awaitable[T]]) -> T:
    """Do a job, and serve the app meanwhile unless another worker has the queue.

    Joining that one would mean taking other people's replies, whose agents the app may lack.
    """
    export_traces()
    if await live_workers(client.temporal, client.task_queue):
        return await first(job(), _stand_by(client, app))
    async with Worker(client, app.agents.values(), grace=5):
        return await job()


async def _stand_by(client: Client, app: App) -> NoReturn:
    while True:
        await asyncio.sleep(1)
        with suppress(ServerUnavailable):
            if not await live_workers(client.temporal, client.task_queue):
                async with Worker(client, app.agents.values(), grace=5):
                    await asyncio.Future()


async def _until_told_to_stop() -> None:
    with catching(signal.SIGINT, signal.SIGTERM) as told:
        await told.wait()


async def _watch_server(home: Path) -> NoReturn:
    while is_running(home):
        await asyncio.sleep(0.25)
    raise ServerUnavailable(
        f"The embedded Temporal server has stopped; {home / 'server.log'} may say why. "
        "Run `perdure dev` again, and open replies go on."
    )
