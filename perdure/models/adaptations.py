"""Applying an `Adaptation` to a request. The transcript and the context stay as they are."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from perdure.core.context.context_window import READ_OFFLOADED
from perdure.core.context.learned_model_profile import Adaptation, AttachmentKind
from perdure.core.messages import (
    Block,
    Content,
    DataBlock,
    Msg,
    ProviderToolBlock,
    TextBlock,
    ThinkingBlock,
    ToolCallBlock,
    ToolResultBlock,
    blocks_of,
)
from perdure.models.base import ModelRequest, ToolSchema
from perdure.models.formatting.tool_schemas import simple_schema

Rewrite = Callable[[Msg], list[Msg]]
_SIGNED = TextBlock | ToolCallBlock | ProviderToolBlock
_REFUSED_TEXT = "[A text that cannot be shown, since the provider refused it.]"


def adapt(request: ModelRequest, adaptation: Adaptation) -> ModelRequest:
    messages, tools = request.messages, request.tools
    if adaptation.no_reasoning:
        messages = [new for message in messages for new in _without_reasoning(message)]
    elif adaptation.no_reasoning_through:
        messages = _through(messages, adaptation.no_reasoning_through, _without_reasoning)
    if adaptation.no_calls_through:
        messages = _through(messages, adaptation.no_calls_through, _with_calls_as_text)
    if adaptation.omitted or adaptation.attachment_kinds:
        messages = [_with_notes(message, adaptation) for message in messages]
    if adaptation.no_added_tools:
        tools = [tool for tool in tools if tool.name != READ_OFFLOADED]
    if adaptation.schemas:
        tools = [_with_lesser_schema(tool, adaptation) for tool in tools]
    return replace(request, messages=messages, tools=tools)


def attachments_in(blocks: Sequence[Block]) -> Iterator[DataBlock]:
    for block in blocks:
        if isinstance(block, DataBlock):
            yield block
        elif isinstance(block, ToolResultBlock) and not isinstance(block.output, str):
            yield from attachments_in(block.output)


def kind_of(attachment: DataBlock) -> AttachmentKind | None:
    media_type = attachment.source.media_type.lower()
    return "image" if media_type.startswith("image/") else "pdf" if "pdf" in media_type else None


def _through(messages: Sequence[Msg], block_id: str, rewrite: Rewrite) -> Sequence[Msg]:
    """Rewrite the messages up to a block. If a compression has dropped that block, rewrite none."""
    for at in reversed(range(len(messages))):
        message = messages[at]
        if block_id in (ids := [block.id for block in message.content]):
            end = len(ids) - ids[::-1].index(block_id)  # a result has the id of its call
            earlier = [*messages[:at], message.but(content=message.content[:end])]
            rest = [message.but(content=message.content[end:])] if end < len(ids) else []
            return [*(new for one in earlier for new in rewrite(one)), *rest, *messages[at + 1 :]]
    return messages


def _without_reasoning(message: Msg) -> list[Msg]:
    """Signatures and encrypted items are in the extras of text and calls, too."""
    content = [
        block.but(extras=None) if isinstance(block, _SIGNED) else block
        for block in message.content
        if not isinstance(block, ThinkingBlock)
    ]
    return [message.but(content=content)]


def _with_calls_as_text(message: Msg) -> list[Msg]:
    """The calls are told on the user's side, so that the model does not imitate their form."""
    calls = {block.id: block for block in message.content if isinstance(block, ToolCallBlock)}
    if not calls:
        return [message]
    told: list[Msg] = []
    for block in message.content:
        if isinstance(block, TextBlock | ProviderToolBlock):
            told.append(message.but(content=[block.but(extras=None)]))
        elif isinstance(block, ToolResultBlock) and (call := calls.get(block.id)):
            head = f"[You called {call.name} with {call.input}. Its result ({block.state}):]"
            content = [TextBlock(id=block.id, text=head), *blocks_of(block.output)]
            told.append(message.but(role="user", content=content))
    return told


def _with_notes(message: Msg, adaptation: Adaptation) -> Msg:
    def shown(part: Content) -> Content:
        if isinstance(part, TextBlock):
            return part.but(text=_REFUSED_TEXT) if part.id in adaptation.omitted else part
        if part.id not in adaptation.omitted and kind_of(part) not in adaptation.attachment_kinds:
            return part
        details = ", ".join(filter(None, [part.name, part.source.media_type]))
        note = f"[An attachment that cannot be shown, since the provider refused it: {details}]"
        return TextBlock(id=part.id, text=note)

    def shown_block(block: Block) -> Block:
        if isinstance(block, ToolResultBlock) and block.id in adaptation.omitted:
            return block.but(output=_REFUSED_TEXT)
        if isinstance(block, ToolResultBlock) and not isinstance(block.output, str):
            return block.but(output=[shown(part) for part in block.output])
        return shown(block) if isinstance(block, DataBlock | TextBlock) else block

    return message.but(content=[shown_block(block) for block in message.content])


def _with_lesser_schema(tool: ToolSchema, adaptation: Adaptation) -> ToolSchema:
    is_simple = adaptation.schemas == "simple"
    schema = simple_schema(tool.input_schema) if is_simple else {"type": "object", "properties": {}}
    if schema == tool.input_schema:
        return tool
    original = json.dumps(tool.input_schema, ensure_ascii=False)
    description = f"{tool.description}\n\nThe input must match this JSON Schema: {original}"
    return ToolSchema(tool.name, description.lstrip(), schema)
