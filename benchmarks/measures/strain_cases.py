"""The outsized replies of `strain`, and the process that serves one."""

import asyncio
import resource
import sys
import uuid
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import Field

from benchmarks.script import MODEL, Cue, expect, now
from perdure import Agent, Client, DataBlock, LimitExceeded, Worker, tool
from perdure.models import Model, ModelRequest, OpenAIChatModel, TextChunk
from perdure.testing import ScriptedModel, call

_NEARLY = "a" * 58 + "!"


class Finding(NamedTuple):
    seconds: float
    stall_ms: float
    other_reply_ms: float
    peak_mb: float


@dataclass(frozen=True)
class Point:
    x: int
    y: int


@tool(read_only=True)
def take(
    words: Annotated[str, Field(pattern=r"^([A-Za-z0-9]+ ?)*$")] = "",
    looking_ahead: Annotated[str, Field(pattern=r"^(?=.)(a|aa)*$")] = "a",
    points: frozenset[Point] = frozenset(),
) -> int:
    return len(points)


class Endless(Model):
    def __init__(self, delta: int) -> None:
        self._chunk = TextChunk("x" * delta)

    async def generate(self, request: ModelRequest) -> AsyncIterator[TextChunk]:
        while True:
            yield self._chunk


def _calling(**input: Any) -> tuple[Model, Any]:
    return ScriptedModel(call("take", **input), "Done.", context_size=10**9), "go"


def _points(count: int) -> tuple[Model, Any]:
    return _calling(points=[{"x": x, "y": 0} for x in range(count)])


def _sending(*parts: Any) -> tuple[Model, Any]:
    return OpenAIChatModel(MODEL, context_size=10**9), [*parts, str(Cue())]


CASES: dict[str, Callable[[], tuple[Model, Any]]] = {
    "Nothing unusual": _calling,
    "59 characters for a pattern that backtracks": lambda: _calling(words=_NEARLY),
    "The same, and the pattern looks ahead": lambda: _calling(looking_ahead=_NEARLY),
    "A set of 1,000 points": lambda: _points(1000),
    "A set of 10,000 points": lambda: _points(10_000),
    "An endless turn, 4 KB at a time": lambda: (Endless(4096), "go"),
    "An endless turn, 4 bytes at a time": lambda: (Endless(4), "go"),
    "A message of 2,000 parts": lambda: _sending(*["x"] * 1999),
    "A message of 20,000 parts": lambda: _sending(*["x"] * 19_999),
    "A message of 200,000 parts, refused": lambda: _sending(*["x"] * 199_999),
    "A 20 MB image": lambda: _sending(DataBlock.from_bytes(bytes(20 * 2**20), "image/png")),
}


@asynccontextmanager
async def serve(temporal: str, home: Path, name: str) -> AsyncIterator[tuple[Client, Any]]:
    model, input = CASES[name]()
    key = f"strain-{uuid.uuid4().hex[:8]}"
    agents = [Agent("strained", model=model, tools=[take]), Agent("other", model=f"openai:{MODEL}")]
    client = await Client.connect(temporal, store=f"sqlite:///{home}/{key}.db", task_queue=key)
    async with client, Worker(client, agents, grace=0):
        await _other_reply(client)
        yield client, input


async def endure(subject: tuple[Client, Any], name: str) -> Finding:
    client, input = subject
    stalls, others, began = [0.0], [0.0], now()

    async def strained() -> float:
        with suppress(LimitExceeded):
            result = await (await client.start("strained", input)).result()
            expect(f"The ending of {name!r}", str(result.finished_reason), "completed")
        return (now() - began) / 1000

    async def watch_the_loop() -> None:
        while not reply.done():
            asleep = now()
            await asyncio.sleep(0.005)
            stalls.append(now() - asleep - 5)

    async def reply_meanwhile() -> None:
        while not reply.done():
            others.append(await _other_reply(client))
            await asyncio.sleep(0.1)

    watchers = asyncio.gather(watch_the_loop(), reply_meanwhile())
    reply = asyncio.create_task(strained())
    await watchers
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    peak_mb = peak / (2**20 if sys.platform == "darwin" else 2**10)
    return Finding(await reply, max(stalls), max(others), peak_mb)


async def _other_reply(client: Client) -> float:
    began = now()
    await (await client.start("other", str(Cue()))).result()
    return now() - began
