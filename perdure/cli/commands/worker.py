"""Running workers: for `worker`, `serve` and `dev`, and behind `run` and `chat`."""

import asyncio
import os
import socket
import sys
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import NoReturn, TypeVar

from perdure.cli.process.app_loading import App
from perdure.cli.process.garbage_collector import tune_garbage_collector
from perdure.cli.process.trace_export import export_traces
from perdure.client import Client
from perdure.core.errors import ServerUnavailable
from perdure.plumbing.background import first_of
from perdure.temporal.pollers import pollers
from perdure.worker import Worker

T = TypeVar("T")
# An idle worker polls anew every minute, but Temporal lists it for five after its last poll.
_SILENT_SECONDS = 75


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
    if await _has_worker(client):
        return await first_of(job(), _stand_by(client, app))
    async with Worker(client, app.served, grace=5):
        return await job()


async def _stand_by(client: Client, app: App) -> NoReturn:
    while True:
        await asyncio.sleep(1)
        with suppress(ServerUnavailable):
            if not await _has_worker(client):
                async with Worker(client, app.served, grace=5):
                    await asyncio.Future()


async def _has_worker(client: Client) -> bool:
    """Whether a worker polls the queue. Unlike the leases, this finds those of another store."""
    identities = await pollers(client.temporal, client.task_queue, _SILENT_SECONDS)
    return not all(map(_has_exited, identities))


def _has_exited(identity: str) -> bool:
    """An identity is `PID@HOST` by default. Only this machine's processes can be checked."""
    pid, _, host = identity.partition("@")
    if sys.platform == "win32" or host != socket.gethostname() or not pid.isdecimal():
        return False
    try:
        os.kill(int(pid), 0)  # sends nothing
    except (OSError, OverflowError) as error:
        return not isinstance(error, PermissionError)
    return int(pid) == os.getpid()  # in a container, an earlier process may have had our id
