"""Moving work off the event loop when it is large. Small work costs less than the hop."""

import asyncio
from collections.abc import Callable, Iterable
from typing import TypeVar

from perdure.core.messages import Block

T = TypeVar("T")
# Reading, counting or encoding either amount takes some tens of milliseconds.
MANY_PARTS, MANY_CHARACTERS = 2000, 1_000_000


async def off_loop_if(is_large: bool, work: Callable[[], T]) -> T:
    return await asyncio.to_thread(work) if is_large else work()


def are_large(blocks: Iterable[Block]) -> bool:
    characters = 0
    for parts, block in enumerate(blocks):
        characters += _characters(block)
        if parts >= MANY_PARTS or characters > MANY_CHARACTERS:
            return True
    return False


def _characters(block: Block) -> int:
    # By tag, since `isinstance` is slow for pydantic's classes, and this runs on every step.
    if block.type == "tool_result":
        output = block.output
        return len(output) if isinstance(output, str) else sum(map(_characters, output))
    if block.type == "tool_call":
        return len(block.input)
    if block.type == "provider_tool":
        return len(block.input) + len(block.output)
    if block.type == "data":
        # Any other file may have to be decoded or unpacked, which is slow however small it is.
        if not block.source.media_type.startswith(("image/", "application/pdf")):
            return MANY_CHARACTERS + 1
        return len(block.source.data or block.source.url or "")
    return len(block.text if block.type == "text" else block.thinking)
