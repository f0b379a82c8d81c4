"""A worker in a process of its own, for a demo to kill."""

import asyncio
import os
import sys
from asyncio.subprocess import PIPE, Process
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from perdure.agent import Agent
from perdure.cli.process.trace_export import export_traces
from perdure.cli.terminal.user_input import read_message
from perdure.client import Client
from perdure.core.errors import PerdureError
from perdure.worker import Worker


@asynccontextmanager
async def running(client: Client, module: str, *arguments: str | None) -> AsyncIterator[Process]:
    """Run a module of the demo that calls `serve`, on the client's server and queue."""
    where = {
        "TEMPORAL_ADDRESS": client.temporal.service_client.config.target_host,
        "PERDURE_TASK_QUEUE": client.task_queue,
    }
    worker = await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", "-m", f"{__package__}.{module}", *filter(None, arguments)),
        stdin=PIPE,
        stdout=PIPE,
        env=os.environ | where,
        start_new_session=True,  # so that Ctrl-C is the demo's to handle
    )
    assert worker.stdin and worker.stdout
    try:
        if not await worker.stdout.readline():
            raise PerdureError("The demo's worker exited as it started.")
        yield worker
    finally:
        worker.stdin.close()
        await worker.wait()


async def serve(agent: Agent) -> None:
    export_traces()
    async with await Client.connect() as client, Worker(client, [agent], grace=0):
        print("ready", flush=True)
        await read_message()  # stdin ends when the demo does, even if that is killed
