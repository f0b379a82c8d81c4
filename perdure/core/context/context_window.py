"""Fitting a conversation to a model: counting, choosing what to compress, and truncating."""

import json
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress

from perdure.core.messages import (
    Block,
    Content,
    DataBlock,
    Output,
    ProviderToolBlock,
    TextBlock,
    ThinkingBlock,
    ToolCallBlock,
    ToolResultBlock,
    blocks_of,
    join_output,
)
from perdure.core.text import clip

Counter = Callable[[str], float]
DATA_BLOCK_TOKENS = 2000
READ_OFFLOADED = "read_offloaded"
"""The tool that Perdure adds once something has left the context."""


def count_blocks(blocks: Iterable[Block], count: Counter) -> float:
    return sum(count_block(block, count) for block in blocks)


def count_block(block: Block, count: Counter) -> float:
    match block:
        case TextBlock(text=text) | ThinkingBlock(thinking=text) | ToolCallBlock(input=text):
            return count(text)
        case ToolResultBlock(output=output):
            return count(output) if isinstance(output, str) else count_blocks(output, count)
        case ProviderToolBlock():
            return count(block.input) + count(block.output)
        case DataBlock():
            return DATA_BLOCK_TOKENS


def find_cut(blocks: Sequence[Block], fixed: float, reserve: float, count: Counter) -> int:
    """How many of the oldest blocks a compression drops.

    The rest fits `reserve` together with the `fixed` tokens, and has the call of every result.
    """
    cut, total = len(blocks), fixed
    while cut and round(total := total + count_block(blocks[cut - 1], count)) <= reserve:
        cut -= 1
    if cut == 0:
        return len(blocks)
    call_at = {b.id: at for at, b in enumerate(blocks) if isinstance(b, ToolCallBlock)}
    for at, block in enumerate(blocks):
        if at >= cut and isinstance(block, ToolResultBlock) and call_at.get(block.id, -1) < cut:
            cut = at + 1
    return cut


def split_output(output: Output, limit: int, count: Counter) -> tuple[Output, Output]:
    """The head of a result that fits `limit` tokens, and the remainder."""
    blocks = blocks_of(output)
    sizes = [count_block(block, count) for block in blocks]
    if round(sum(sizes)) <= limit:
        return output, ""
    room, at = float(limit), 0
    while sizes[at] <= room:
        room -= sizes[at]
        at += 1
    head: list[Content] = blocks[:at]
    if isinstance(block := blocks[at], DataBlock):
        return join_output(head), join_output(blocks[at:])
    keep = int(len(block.text) * room / sizes[at])
    return join_output(head, block.text[:keep]), join_output(block.text[keep:], blocks[at + 1 :])


def truncation_notice(reference: str | None) -> str:
    where = f" The rest is offloaded as {reference}." if reference else ""
    return f"\n[TRUNCATED: the result was too long.{where}]"


def with_edit_notice(result: ToolResultBlock, proposed: str, approved: str) -> ToolResultBlock:
    """Unless it is told of an edit, the model takes it for a slip of its own, and calls again."""
    with suppress(ValueError, RecursionError):
        if json.loads(proposed) == json.loads(approved):
            return result
    notice = (
        "\n[A person changed the input of this call on purpose when approving it. "
        f"The call shows their input. Yours was: {clip(proposed, 4000)}]"
    )
    return result.but(output=join_output(result.output, notice))
