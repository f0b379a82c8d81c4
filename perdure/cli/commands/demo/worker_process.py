"""A worker in a process of its own, for a demo to kill."""

import asyncio
import os
import sys
from asyncio.subprocess import PIPE, Process

from perdure.agent import Agent
from perdure.cli.process.trace_export import export_traces
from perdure.cli.terminal.user_input import read_message
from perdure.client import Client
from perdure.core.errors import PerdureError
from perdure.worker import Worker


async def start(client: Client, module: str, *arguments: str) -> Process:
    """Run a module of the demo that calls `serve`, on the client's server and queue."""
    where = {
        "TEMPORAL_ADDRESS": client.temporal.service_client.config.target_host,
        "PERDURE_TASK_QUEUE": client.task_queue,
    }
    worker = await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", "-m", f"{__package__}.{module}", *arguments),
        stdin=PIPE,
        stdout=PIPE,
        env=os.environ | where,
        start_new_session=True,  # so that Ctrl-C is the demo's to handle
    )
    try:
        if not (worker.stdout and await worker.stdout.readline()):
            raise PerdureError("The demo's worker exited as it started.")
    except BaseException:
        await stop(worker)
        raise
    return worker


async def stop(worker: Process) -> None:
    assert worker.stdin
    worker.stdin.close()
    await worker.wait()


async def serve(agent: Agent) -> None:
    export_traces()
    async with await Client.connect() as client, Worker(client, [agent], grace=0):
        print("ready", flush=True)
        await read_message()  # stdin ends when the demo does, even if that is killed
