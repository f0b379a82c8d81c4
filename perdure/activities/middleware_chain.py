"""Wrapping a handler in middleware."""

import inspect
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Sequence
from contextlib import AsyncExitStack
from functools import partial
from typing import Any, TypeVar

from perdure.core.records.reply_context import ReplyContext

Request = TypeVar("Request")
Chunk = TypeVar("Chunk")


def layered(
    stack: AsyncExitStack,
    hooks: Sequence[Callable[..., Any]],
    ctx: ReplyContext,
    handler: Callable[[Request], AsyncIterator[Chunk]],
) -> Callable[[Request], AsyncIterator[Chunk]]:
    """`handler` inside `hooks`, the first outermost.

    `stack` closes every layer's stream, which a hook's plain `async for` would leave open.
    """

    def enter(depth: int, request: Request) -> AsyncIterator[Chunk]:
        if depth == len(hooks):
            stream: Any = handler(request)
        else:
            stream = hooks[depth](ctx, request, partial(enter, depth + 1))
        opened: AsyncIterator[Chunk] = _awaited(stream) if inspect.isawaitable(stream) else stream
        if isinstance(opened, AsyncGenerator):
            stack.push_async_callback(opened.aclose)
        return opened

    return partial(enter, 0)


async def _awaited(stream: Any) -> AsyncIterator[Any]:
    async for chunk in await stream:
        yield chunk
