"""Whether three workers keep to one limit, and how much of it they use."""

import asyncio
from bisect import bisect_left
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from itertools import accumulate

from benchmarks.options import Options
from benchmarks.processes import spawn
from benchmarks.report import Section, Target
from benchmarks.script import expect, now
from benchmarks.stage import Stage, note
from perdure import Agent, Client, RateLimit, Worker
from perdure.testing import ScriptedModel

Span = tuple[float, float]
"""When a model call began and ended, in milliseconds."""
_WORKERS, _CONCURRENT, _PER_MINUTE, _MINUTES = 3, 6, 120, 3
_spans: list[Span] = []


async def measure(stage: Stage, options: Options) -> Section:
    rows, targets = [("Limit", "Calls", "Most seen", "Used", "Calls by worker")], []
    for limit, calls in (
        (RateLimit(concurrent=_CONCURRENT), 40 * _CONCURRENT),
        (RateLimit(per_minute=_PER_MINUTE), (_MINUTES + 1) * _PER_MINUTE),
    ):
        note(f"{limit}...")
        async with AsyncExitStack() as stack:
            workers = [
                await stack.enter_async_context(spawn(_enter, stage, limit))
                for _ in range(_WORKERS)
            ]
            await workers[0].run(_work_through, calls, patience=120 * (_MINUTES + 1))
            each = [await worker.run(_take_spans) for worker in workers]
        expect("Whether each worker made calls", list(map(bool, each)), [True] * _WORKERS)
        spans = sorted(span for own in each for span in own)
        most, used = _at_once(spans) if limit.concurrent else _in_a_minute(spans)
        name = f"concurrent={_CONCURRENT}" if limit.concurrent else f"per_minute={_PER_MINUTE}"
        shares = ", ".join(str(len(own)) for own in each)
        rows.append((name, str(len(spans)), str(most), f"{used:.0%}", shares))
        targets += [
            Target.judge(f"{name}: most seen", most, "≤", limit.concurrent or _PER_MINUTE),
            Target.judge(f"{name}: share used", used, "≥", 0.9),
        ]
    return Section(
        f"One rate limit, {_WORKERS} workers",
        rows,
        "The model takes a second, and notes its own times. A batch keeps 30 calls waiting.",
        targets,
    )


def _at_once(spans: list[Span]) -> tuple[int, float]:
    """The peak, and the mean as a share of the limit, until the last call has begun."""
    changes = sorted([*((began, 1) for began, _ in spans), *((ended, -1) for _, ended in spans)])
    first, last = spans[0][0], spans[-1][0]
    busy = sum(min(ended, last) - began for began, ended in spans)
    return max(accumulate(change for _, change in changes)), busy / (last - first) / _CONCURRENT


def _in_a_minute(spans: list[Span]) -> tuple[int, float]:
    """The most in any 60 seconds, and the share of the limit over whole rounds of it."""
    starts = [began for began, _ in spans]
    most = max(bisect_left(starts, at + 60_000) - index for index, at in enumerate(starts))
    return most, 60_000 * _MINUTES / (starts[_MINUTES * _PER_MINUTE] - starts[0])


@asynccontextmanager
async def _enter(stage: Stage, limit: RateLimit) -> AsyncIterator[Client]:
    async def answer(_: object) -> str:
        began = now()
        await asyncio.sleep(1)
        _spans.append((began, now()))
        return "Done."

    queue = f"limit-{limit.concurrent}-{limit.per_minute}"
    store = f"sqlite:///{stage.home}/{queue}.db"
    async with (
        await Client.connect(stage.temporal, store=store, task_queue=queue) as client,
        Worker(client, [Agent("bench", model=ScriptedModel(answer, rate_limit=limit))], grace=0),
    ):
        yield client


async def _work_through(client: Client, calls: int) -> None:
    await (await client.batch("bench", ["Go."] * calls, concurrency=30)).wait()


async def _take_spans(_: Client) -> list[Span]:
    return _spans
