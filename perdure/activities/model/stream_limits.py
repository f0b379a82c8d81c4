"""Ending the stream of a model that does not stop writing."""

import asyncio
from collections.abc import AsyncIterator, Callable

from perdure.core.records.limits import Limits
from perdure.core.records.reply_context import ReplyContext
from perdure.core.turns.chunks import ModelChunk, StopChunk
from perdure.core.turns.turn_size import TurnSize
from perdure.models.base import ModelRequest
from perdure.observability.log import log

# A stream whose chunks are always ready never waits, so nothing else would run, not even a cancel.
_CHUNKS_BETWEEN_PAUSES = 128


async def within_limits(
    limits: Limits,
    ctx: ReplyContext,
    request: ModelRequest,
    generate: Callable[[ModelRequest], AsyncIterator[ModelChunk]],
) -> AsyncIterator[ModelChunk]:
    """A hook that ends a turn at a limit, just as a provider ends one at its own."""
    size = TurnSize(limits)
    async for chunk in generate(request):
        if fitting := size.take(chunk):
            yield fitting
        if size.exceeded:
            log().warning("turn cut off", reason=str(size.exceeded))
            ctx.emit("turn_cut_off", {"reason": str(size.exceeded)})
            yield StopChunk("length")
            return
        if size.chunks % _CHUNKS_BETWEEN_PAUSES == 0:
            await asyncio.sleep(0)
