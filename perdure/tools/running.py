"""Running any kind of Python callable as one stream of chunks, without blocking the loop."""

import asyncio
import contextvars
import inspect
import threading
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Generator, Iterator
from concurrent.futures import Future
from contextlib import aclosing, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any, TypeVar

from perdure.core.base_record import Json
from perdure.core.turns.chunks import ToolChunk
from perdure.tools.outputs import as_chunk

if TYPE_CHECKING:
    from perdure.tools.base import Tool, ToolContext

T = TypeVar("T")
_EXHAUSTED = object()
_kept_thread: contextvars.ContextVar["_KeptThread"] = contextvars.ContextVar("kept_thread")
_shared_thread: contextvars.ContextVar["ToolThread"] = contextvars.ContextVar("shared_thread")


@dataclass
class _KeptThread:
    """The thread that a call's function ran on, which lives until its value is converted."""

    thread: "ToolThread | None" = None
    value: Any = None
    is_wanted: bool = True


async def run_tool(tool: "Tool", ctx: "ToolContext", input: Json) -> AsyncGenerator[ToolChunk]:
    """Run `tool` and yield its output, whether it returns or yields, sync or async."""
    value = await _call(partial(tool.run, ctx, input))
    if inspect.isgenerator(value):
        value = _iterate_off_loop(value)
    if inspect.isasyncgen(value):
        async with aclosing(value):
            async for item in value:
                yield as_chunk(item)
    elif isinstance(value, AsyncIterator):
        async for item in value:
            yield as_chunk(item)
    else:
        yield value


async def _call(run: partial[Any]) -> Any:
    """What a tool returns, as a chunk unless it is a stream.

    A value is converted on the thread that made it: a SQLite cursor can be read on no other.
    """
    token = _kept_thread.set(kept := _KeptThread())
    try:
        value = await call_off_loop(run)
        if inspect.isgenerator(value) or isinstance(value, AsyncIterator):
            return value
        if kept.thread and kept.value is value and not isinstance(value, str):
            return await _outlast_cancellation(kept.thread.submit(partial(as_chunk, value)))
        return as_chunk(value)
    finally:
        kept.is_wanted = False
        if kept.thread:
            kept.thread.submit(lambda: None, last=True)
        _kept_thread.reset(token)


async def call_off_loop(function: partial[Any]) -> Any:
    """Call `function`, on a thread unless it is async, and await what it returns if need be."""
    if inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function):
        value = function()
    elif (kept := _kept_thread.get(None)) and kept.is_wanted:
        kept.thread, kept.is_wanted = _thread_for_call(), False
        value = kept.value = await _outlast_cancellation(kept.thread.submit(function))
    else:
        value = await _outlast_cancellation(_thread_for_call().submit(function, last=True))
    return await value if inspect.isawaitable(value) else value


@contextmanager
def sync_code_on(thread: "ToolThread") -> Iterator[None]:
    """Run a tool's sync code on a shared thread, to which its deps may be tied."""
    token = _shared_thread.set(thread)
    try:
        yield
    finally:
        _shared_thread.reset(token)


def _thread_for_call() -> "ToolThread":
    return _shared_thread.get(None) or ToolThread()


class ToolThread:
    """A daemon thread of a call's own: a stuck tool neither starves a pool nor blocks the exit."""

    def __init__(self, *, is_shared: bool = False) -> None:
        self._is_shared = is_shared
        self._jobs: SimpleQueue[tuple[Callable[[], Any], Future[Any], bool]] = SimpleQueue()
        context = contextvars.copy_context()
        threading.Thread(target=context.run, args=(self._work,), daemon=True).start()

    def submit(self, function: Callable[[], T], *, last: bool = False) -> Future[T]:
        future: Future[T] = Future()
        future.set_running_or_notify_cancel()
        self._jobs.put((function, future, last and not self._is_shared))
        return future

    def close(self) -> None:
        """The thread ends once it has done all that it was given."""
        self._is_shared = False
        self.submit(lambda: None, last=True)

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
    task, thread = asyncio.current_task(), _thread_for_call()
    assert task is not None

    def advance() -> Any:
        item = next(generator, _EXHAUSTED)
        return item if item is _EXHAUSTED else as_chunk(item)

    try:
        while (item := await _outlast_cancellation(thread.submit(advance))) is not _EXHAUSTED:
            yield item
            if task.cancelling():
                raise asyncio.CancelledError
    finally:
        await asyncio.wrap_future(thread.submit(generator.close, last=True))
