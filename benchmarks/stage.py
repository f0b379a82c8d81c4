"""The servers that all contestants share, and the processes of each."""

import os
import socket
import sys
import tempfile
import uuid
from collections.abc import AsyncIterator, Iterable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

from benchmarks import contestants
from benchmarks.contestants import FLOOR, Seat
from benchmarks.model_server import model_server
from benchmarks.processes import Child, spawn, subject_of
from benchmarks.script import Cue, expect, take_tool_starts

LAYOUTS = {1: "one process", 2: "two processes"}

_FOREIGN = ("OPENAI_", "TEMPORAL_", "PERDURE_", "LANGCHAIN_", "LANGSMITH_", "LOGFIRE_", "OTEL_")
_OFFLINE = {
    "DO_NOT_TRACK": "1",
    "LANGSMITH_TRACING": "false",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "OPENAI_API_KEY": "not-a-real-key",
    "PYDANTIC_AI_NO_BANNER": "1",
    "TEMPORAL_CONFIG_FILE": os.devnull,
    "TEMPORAL_VERSION_CHECK_DISABLED": "1",
}


@dataclass(frozen=True)
class Player:
    """A running contestant. In the layout of one process, `client` is `worker`."""

    seat: Seat
    client: Child
    worker: Child

    async def audit(self, cues: Iterable[Cue]) -> dict[str, list[float]]:
        """Check that the tool ran once for each step of each cue, and return when."""
        starts = await self.worker.run(take_tool_starts)
        if self.seat.name != FLOOR:
            for cue in cues:
                runs = len(starts.get(cue.id, ()))
                expect(f"The count of {self.seat.name}'s tool runs", runs, cue.steps)
        return starts


@dataclass(frozen=True)
class Stage:
    home: Path
    temporal: str
    metrics: str
    """The URL of that server's own."""
    postgres: str | None = None
    """Perdure's store, if that is not a new SQLite file for each contestant."""
    setting: str = ""
    """How it differs from the usual one, for a title."""

    @asynccontextmanager
    async def player(self, name: str, layout: int) -> AsyncIterator[Player]:
        """Start a contestant in fresh processes, with a task queue and a database of its own."""
        key = f"{name}-{uuid.uuid4().hex[:8]}"
        seat = Seat(name, self.temporal, key, self.home / f"{key}.db", self.postgres)
        async with AsyncExitStack() as stack:
            client = worker = await stack.enter_async_context(spawn(contestants.enter, seat, True))
            if layout == 2:
                client = await stack.enter_async_context(spawn(contestants.enter, seat, False))
            note(f"{name}: worker pid {worker.process.pid}, client pid {client.process.pid}")
            yield Player(seat, client, worker)


@asynccontextmanager
async def open_stage() -> AsyncIterator[Stage]:
    _isolate_environment()
    async with temporal_server(is_stock=False) as stage, spawn(model_server) as model:
        os.environ["OPENAI_BASE_URL"] = await model.run(subject_of)
        note(f"model: pid {model.process.pid}")
        yield stage


@asynccontextmanager
async def temporal_server(*, is_stock: bool) -> AsyncIterator[Stage]:
    """The embedded server; or, if `is_stock`, the same with none of its dynamic configuration."""
    # Imported here, since the peers' processes load this module and should not carry Perdure.
    from perdure.embedded import server

    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = [one for one in server._OPTIONS if not (is_stock and "dynamic-config" in one)]
    with (
        tempfile.TemporaryDirectory(prefix="perdure-bench-") as home,
    ):
        async with AsyncExitStack() as stack:
            with mock.patch.object(server, "_OPTIONS", [*options, f"--metrics-port={port}"]):
                temporal = await stack.enter_async_context(server.embedded_server(home))
            note(f"Temporal: pid {temporal.pid}, {temporal.ui}")
            yield Stage(Path(home), temporal.address, f"http://127.0.0.1:{port}/metrics")


def note(progress: str) -> None:
    print(progress, file=sys.stderr, flush=True)


def _isolate_environment() -> None:
    """Keep the shell's keys, proxies and exporters from the children, so all stays on loopback."""
    for name in os.environ.keys() - {"PERDURE_TEMPORAL_BIN"}:
        if name.startswith(_FOREIGN) or name.upper().endswith("_PROXY"):
            del os.environ[name]
    os.environ.update(_OFFLINE)
