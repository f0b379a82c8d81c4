"""`perdure serve` in a process of its own, beside a contestant."""

import asyncio
import os
import re
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import psutil

from benchmarks.contestants.perdure import Perdure
from benchmarks.script import WrongOutcome
from benchmarks.stage import Player


@asynccontextmanager
async def serve(player: Player) -> AsyncIterator[tuple[psutil.Process, int]]:
    seat, log = player.seat, player.seat.database.with_suffix(".log")
    settings = {
        "TEMPORAL_ADDRESS": seat.temporal,
        "PERDURE_STORE": f"sqlite:///{seat.database}",
        "PERDURE_TASK_QUEUE": seat.task_queue,
    }
    with log.open("w") as stderr:
        command = [sys.executable, "-m", "perdure", "serve", "--port=0"]
        gateway = psutil.Popen(command, env=os.environ | settings, stderr=stderr)
    try:
        while not (found := re.search(r'"http://127.0.0.1:(\d+)"', log.read_text())):
            if gateway.poll() is not None:
                raise WrongOutcome(f"The gateway did not start. {log.read_text()}")
            await asyncio.sleep(0.1)
        yield gateway, int(found[1])
    finally:
        gateway.kill()
        gateway.wait()


async def admin_token(perdure: Perdure, name: str) -> str:
    return await perdure.client.create_token(name, roles=["admin"])
