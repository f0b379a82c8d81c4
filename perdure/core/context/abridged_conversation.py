"""A conversation as one plain text of a given size, for a provider that refuses it as it is."""

from collections.abc import Iterator, Sequence

from perdure.core.context.context_window import Counter
from perdure.core.messages import (
    Block,
    DataBlock,
    Msg,
    TextBlock,
    ToolCallBlock,
    ToolResultBlock,
    blocks_of,
)

# Less than this of a paragraph says nothing, so it is better to have fewer of them.
_LEAST_TOKENS = 25


def shorten(messages: Sequence[Msg], tokens: float, count: Counter, *, results: bool) -> str:
    """Long paragraphs lose their middle and short ones stay whole, so that the thread survives."""
    paragraphs = [text for message in messages for text in _paragraphs(message, results)]
    if len(paragraphs) > (most := max(int(tokens / _LEAST_TOKENS), 3)):
        # The first usually has the task.
        paragraphs = [paragraphs[0], "[Some messages are left out.]", *paragraphs[2 - most :]]
    share = _equal_share(sorted(map(count, paragraphs)), tokens)
    return "\n\n".join(abridge(paragraph, share, count) for paragraph in paragraphs)


def abridge(text: str, tokens: float, count: Counter) -> str:
    """The text, or about that many tokens from its two ends."""
    if (size := count(text)) <= tokens:
        return text
    kept = int(len(text) * tokens / size / 2)
    return (
        f"{text[:kept]} [TRUNCATED: {len(text) - 2 * kept} characters] {text[len(text) - kept :]}"
    )


def _equal_share(ascending_sizes: Sequence[float], total: float) -> float:
    """The size to which the largest must be cut for all of them to fit."""
    for at, size in enumerate(ascending_sizes):
        if size > (share := total / (len(ascending_sizes) - at)):
            return share
        total -= size
    return float("inf")


def _paragraphs(message: Msg, results: bool) -> Iterator[str]:
    for block in message.content:
        match block:
            case TextBlock() | DataBlock():
                yield f"[{message.role}] {_text(block)}"
            case ToolCallBlock():
                yield f"[call of {block.name}] {block.input}"
            case ToolResultBlock():
                output = " ".join(map(_text, blocks_of(block.output))) if results else "(left out)"
                yield f"[result of {block.name}: {block.state}] {output}"


def _text(block: Block) -> str:
    if isinstance(block, DataBlock):
        return f"(attachment: {block.name or block.source.media_type})"
    return block.text if isinstance(block, TextBlock) else ""
