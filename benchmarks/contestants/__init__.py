"""The contestants. Each has a module with an `enter`, which only its own processes import."""

from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Protocol

from benchmarks.script import Cue

FLOOR, LANGGRAPH, PERDURE, PERDURE_LOCAL = "floor", "langgraph", "perdure", "perdure-local"
TEMPORAL_PEERS = ("openai-agents", "pydantic-ai")
FIRST_RELEASE = "first-release"
CONTESTANTS = (FLOOR, *TEMPORAL_PEERS, LANGGRAPH, PERDURE, PERDURE_LOCAL)

Listener = Callable[[str], None]


@dataclass(frozen=True)
class Seat:
    """What a contestant's client and worker share."""

    name: str
    temporal: str
    task_queue: str
    database: Path
    postgres: str | None = None

    @property
    def store(self) -> str:
        return self.postgres or f"sqlite:///{self.database}"


class Contestant(Protocol):
    async def reply(self, cue: Cue, hear: Listener) -> str:
        """Run one reply, pass on its text as a subscriber gets it, and return its result."""


def enter(seat: Seat, serve: bool) -> AbstractAsyncContextManager[Contestant]:
    """Connect a contestant's client and, if `serve` is set, run its worker."""
    module = PERDURE if seat.name == PERDURE_LOCAL else seat.name.replace("-", "_")
    return import_module(f"{__name__}.{module}").enter(seat, serve)
