"""Running any kind of Python callable as one stream of chunks, without blocking the loop."""

import asyncio
import contextvars
import inspect
import json
import threading
from collections.abc import AsyncGenerator, Callable, Generator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import aclosing, suppress
from functools import partial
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
        value = await _outlast_cancellation(_on_daemon_thread(function))
    return await value if inspect.isawaitable(value) else value


def _on_daemon_thread(function: Callable[[], Any]) -> Future[Any]:
    """A thread of its own: a stuck tool can neither starve a pool nor keep the process alive."""
    future: Future[Any] = Future()

    def work() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            # asyncio cannot carry StopIteration, and SystemExit would end the worker.
            plain = isinstance(error, Exception) and not isinstance(error, StopIteration)
            future.set_exception(error if plain else RuntimeError(repr(error)))

    threading.Thread(target=contextvars.copy_context().run, args=(work,), daemon=True).start()
    return future


async def _outlast_cancellation(work: Future[Any]) -> Any:
    """A thread cannot be stopped, so see it out and report what it really did."""
    future = asyncio.wrap_future(work)
    with suppress(asyncio.CancelledError):
        await asyncio.wait([future])
    # A second cancellation, as when the loop shuts down, does give up.
    return await asyncio.shield(future)


async def _iterate_off_loop(generator: Generator[Any, Any, Any]) -> AsyncGenerator[Any]:
    """Step a generator on one thread, for it may hold something that is tied to its thread."""
    task, context = asyncio.current_task(), contextvars.copy_context()
    assert task is not None
    thread = ThreadPoolExecutor(1)
    try:
        while True:
            step = thread.submit(context.run, lambda: next(generator, _EXHAUSTED))
            if (item := await _outlast_cancellation(step)) is _EXHAUSTED:
                return
            yield item
            if task.cancelling():
                raise asyncio.CancelledError
    finally:
        closed = thread.submit(context.run, generator.close)
        thread.shutdown(wait=False)
        await asyncio.wrap_future(closed)
