"""Entering an agent's `deps` before a tool runs, and leaving them before its result is stored."""

import asyncio
import inspect
from collections.abc import AsyncIterator
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    AsyncExitStack,
    asynccontextmanager,
    closing,
    contextmanager,
)
from dataclasses import dataclass
from functools import partial
from typing import Any

from perdure.agent import Deps
from perdure.core.errors import PerdureError
from perdure.core.records.limits import Limits
from perdure.core.records.reply_context import ReplyContext
from perdure.runtime.cancellation_guards import setting_up
from perdure.tools.running import ToolThread, sync_code_on


class DepsFailed(PerdureError):
    pass


@dataclass
class OpenDeps:
    value: Any = None
    tool_error: BaseException | None = None
    """Set this if the tool did not return, so that a transaction is rolled back."""
    is_tool_running: bool = False
    closing_error: DepsFailed | None = None


@asynccontextmanager
async def open_deps(
    deps: Deps | None, ctx: ReplyContext, limits: Limits
) -> AsyncIterator[OpenDeps]:
    """Raises `DepsFailed` only on entering. By the end the tool has run, and has a result."""
    opened = OpenDeps()
    if deps is None:
        yield opened
        return
    stack = AsyncExitStack()
    bounded = partial(setting_up, limits, "deps", "The agent's deps", DepsFailed)
    try:
        async with bounded():
            opened.value = await _enter(stack, opened, deps, ctx)
        yield opened
    except BaseException as error:
        opened.tool_error = error
        raise
    finally:
        cause = opened.tool_error
        try:
            async with bounded():
                await stack.__aexit__(type(cause) if cause else None, cause, None)
        except DepsFailed as error:
            opened.closing_error = error


async def _enter(stack: AsyncExitStack, opened: OpenDeps, deps: Deps, ctx: ReplyContext) -> Any:
    if inspect.isasyncgenfunction(deps):
        deps = asynccontextmanager(deps)
    elif inspect.isgeneratorfunction(deps):
        deps = contextmanager(deps)
    thread = stack.enter_context(closing(ToolThread(is_shared=True)))
    value = await asyncio.wrap_future(thread.submit(partial(deps, ctx)))
    if is_async := inspect.iscoroutine(value):
        value = await value
    if isinstance(value, AbstractAsyncContextManager):
        return await stack.enter_async_context(value)
    is_manager = isinstance(value, AbstractContextManager)
    if is_manager or not is_async:  # a SQLite connection, for one, works on no other thread
        stack.enter_context(sync_code_on(thread))
    return await _enter_on(thread, stack, opened, value) if is_manager else value


async def _enter_on(
    thread: ToolThread,
    stack: AsyncExitStack,
    opened: OpenDeps,
    manager: AbstractContextManager[Any],
) -> Any:
    """A thread cannot be stopped. If it is still busy, it leaves the manager once it is free."""
    entering = thread.submit(manager.__enter__)

    def leave(*exception: Any) -> None:
        if entering.exception() is None:
            manager.__exit__(*exception)

    async def leave_on_thread(*exception: Any) -> None:
        leaving = thread.submit(partial(leave, *exception))
        if entering.done() and not opened.is_tool_running:
            await asyncio.wrap_future(leaving)

    stack.push_async_exit(leave_on_thread)
    return await asyncio.wrap_future(entering)
