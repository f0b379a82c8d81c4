"""Running any kind of Python callable as one stream of chunks, without blocking the loop."""

import asyncio
import contextvars
import inspect
import json
import threading
from collections.abc import AsyncGenerator, Callable, Generator
from concurrent.futures import Future
from contextlib import aclosing, suppress
from functools import partial
from queue import SimpleQueue
from typing import Any

from pydantic_core import to_jsonable_python

from perdure.core.chunks import ToolChunk
from perdure.core.messages import DataBlock, TextBlock
from perdure.core.record import Json
from perdure.tools.base import Tool, ToolContext

_EXHAUSTED = object()


async def run_tool(tool: Tool, ctx: ToolContext, input: Json) -> AsyncGenerator[ToolChunk]:
    """Run `tool` and yield its output, whether it returns or yields, sync or async."""
    value = await call_off_loop(partial(tool.run, ctx, input))
    if inspect.isgenerator(value):
        value = _iterate_off_loop(value)
    if inspect.isasyncgen(value):
        async with aclosing(value):
            async for item in value:
                yield as_chunk(item)
    else:
        yield as_chunk(value)


def as_chunk(value: Any) -> ToolChunk:
    match value:
        case ToolChunk():
            return value
        case str():
            return ToolChunk(value)
        case TextBlock() | DataBlock():
            return ToolChunk([value])
        case list() if any(isinstance(item, TextBlock | DataBlock) for item in value):
            return ToolChunk([_as_block(item) for item in value])
        case _:
            return ToolChunk(_as_json(value))


def _as_block(item: Any) -> TextBlock | DataBlock:
    if isinstance(item, TextBlock | DataBlock):
        return item
    return TextBlock(text=item if isinstance(item, str) else _as_json(item))


def _as_json(value: Any) -> str:
    # The effect has happened by now, so an odd return value must not read as a failure.
    try:
        plain = partial(to_jsonable_python, serialize_unknown=True)
        return json.dumps(value, ensure_ascii=False, default=plain)
    except (TypeError, ValueError, RecursionError):
        return str(value)


async def call_off_loop(function: partial[Any]) -> Any:
    """Call `function`, on a thread unless it is async, and await what it returns if need be."""
    if inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function):
        value = function()
    else:
        value = await _outlast_cancellation(_Thread().submit(function, last=True))
    return await value if inspect.isawaitable(value) else value


class _Thread:
    """A daemon thread of a call's own: a stuck tool neither starves a pool nor blocks the exit."""

    def __init__(self) -> None:
        self._jobs: SimpleQueue[tuple[Callable[[], Any], Future[Any], bool]] = SimpleQueue()
        context = contextvars.copy_context()
        threading.Thread(target=context.run, args=(self._work,), daemon=True).start()

    def submit(self, function: Callable[[], Any], *, last: bool = False) -> Future[Any]:
        future: Future[Any] = Future()
        future.set_running_or_notify_cancel()
        self._jobs.put((function, future, last))
        return future

    def _work(self) -> None:
        last = False
        while not last:
            function, future, last = self._jobs.get()
            try:
                future.set_result(function())
            except BaseException as error:
                # asyncio cannot carry StopIteration, and SystemExit would end the worker.
                plain = isinstance(error, Exception) and not isinstance(error, StopIteration)
                future.set_exception(error if plain else RuntimeError(repr(error)))


async def _outlast_cancellation(work: Future[Any]) -> Any:
    """A thread cannot be stopped, so see it out and report what it really did."""
    future = asyncio.wrap_future(work)
    with suppress(asyncio.CancelledError):
        await asyncio.wait([future])
    # A second cancellation, as when the loop shuts down, does give up.
    return await asyncio.shield(future)


async def _iterate_off_loop(generator: Generator[Any, Any, Any]) -> AsyncGenerator[Any]:
    """Step a generator on one thread, for it may hold something that is tied to its thread."""
    task, thread = asyncio.current_task(), _Thread()
    assert task is not None
    try:
        while True:
            step = thread.submit(lambda: next(generator, _EXHAUSTED))
            if (item := await _outlast_cancellation(step)) is _EXHAUSTED:
                return
            yield item
            if task.cancelling():
                raise asyncio.CancelledError
    finally:
        await asyncio.wrap_future(thread.submit(generator.close, last=True))
