"""Messages of Anthropic's Messages API."""

from collections.abc import Iterator

from perdure.core.messages import Block, Content, DataBlock, Msg, TextBlock, ThinkingBlock
from perdure.core.text import scrub
from perdure.importing import common_parts as common
from perdure.importing.fields import Fields


def read_message(message: Fields) -> Msg:
    role = message.role("user", "assistant")
    common.require_content(message, "content")
    blocks = [block for part in message.parts("content") for block in _blocks(part)]
    return common.message_of(message, role, blocks)


def _blocks(part: Fields) -> Iterator[Block]:
    match kind := part.text("type"):
        case "thinking":
            yield ThinkingBlock(thinking=part.text("thinking"))
        case "redacted_thinking":
            yield ThinkingBlock(thinking="")
        case "tool_use":
            yield common.call_of(part.text("id"), part, "input")
        case "tool_result":
            is_text = isinstance(part.peek("content"), str)
            output = part.text("content") if is_text else _contents(part) or ""
            yield common.result_of(part.text("tool_use_id"), part, output)
        case _:
            yield from _content(part, kind)


def _contents(holder: Fields, *, in_document: bool = False) -> list[Content]:
    contents: list[Content] = []
    for part in holder.parts("content"):
        if (kind := part.text("type")) == "document" and in_document:
            raise part.unknown_type(kind)
        contents += _content(part, kind)
    return contents


def _content(part: Fields, kind: str) -> list[Content]:
    match kind:
        case "text":
            return [TextBlock(text=part.text("text"))]
        case "image":
            return [_source(part.object("source"))]
        case "document":
            context = [TextBlock(text=text) for text in [part.text_if_any("context")] if text]
            source = part.object("source")
            if source.peek("type") == "content":
                source.take("type")
                return [*context, *_contents(source, in_document=True)]
            return [*context, _source(source, common.PDF, part.text_if_any("title"))]
    raise part.unknown_type(kind)


def _source(source: Fields, type_at_url: str = "", name: str = "") -> DataBlock:
    match kind := source.text("type"):
        case "base64":
            data, media_type = source.text("data"), source.text("media_type")
            return common.from_base64(source, data, media_type, name)
        case "url":
            return common.from_url(source, "url", type_at_url, name)
        case "text":
            media_type = source.text_if_any("media_type") or "text/plain"
            text = scrub(source.text("data"))
            return DataBlock.from_bytes(text.encode(), media_type, name or None)
        case "file":
            raise common.file_at_provider(source)
    raise source.unknown_type(kind)
