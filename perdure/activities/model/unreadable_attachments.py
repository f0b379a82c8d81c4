"""Telling subscribers of the attachments that the model gets only a note for."""

import asyncio
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from perdure.core.events import Custom
from perdure.core.messages import DataBlock, Msg
from perdure.core.text import clip
from perdure.models.base import Model
from perdure.plumbing.large_work import are_large

# A new file is first read here. In the loop's own few threads, some slow workbooks would hold up
# the work of every other session.
_readers = ThreadPoolExecutor(8, "perdure-attachments")


async def unreadable_attachments(model: Model, messages: Sequence[Msg]) -> list[Custom]:
    """The events to commit with this turn, which makes each appear once, whatever is retried."""
    if not (new := _since_the_last_turn(messages)):
        return []
    causes = await asyncio.get_running_loop().run_in_executor(
        _readers if are_large(new) else None, lambda: [model.why_unreadable(one) for one in new]
    )
    return [_event(block, cause) for block, cause in zip(new, causes, strict=True) if cause]


def _since_the_last_turn(messages: Sequence[Msg]) -> list[DataBlock]:
    found: list[DataBlock] = []
    for message in reversed(messages):
        for block in reversed(message.content):
            if block.type == "tool_result":
                # A private result is kept from users, and with it the names of its files.
                if not (block.private or isinstance(block.output, str)):
                    found += (part for part in reversed(block.output) if part.type == "data")
            elif message.role == "assistant":
                return found[::-1]
            elif block.type == "data":
                found.append(block)
    return found[::-1]


def _event(block: DataBlock, cause: str) -> Custom:
    value = {
        "block_id": block.id,
        "name": block.name and clip(block.name, 500),
        "media_type": clip(block.source.media_type, 200),
        "cause": cause,
    }
    return Custom(name="attachment_unreadable", value=value)
