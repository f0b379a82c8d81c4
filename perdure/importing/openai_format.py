"""Messages of OpenAI's Chat Completions API, and of the servers that copy it."""

import mimetypes
from collections.abc import Iterator

from perdure.core.messages import (
    Block,
    Content,
    Msg,
    Output,
    TextBlock,
    ThinkingBlock,
    ToolCallBlock,
    join_output,
)
from perdure.core.turns.arguments import dump_json
from perdure.importing import common_parts as common
from perdure.importing.fields import Fields

_PART_TYPES = ("text", "image_url", "file", "input_audio")


def read_message(message: Fields) -> Msg:
    role = message.role("user", "assistant", "tool", "function")
    common.require_content(message, "content", "tool_calls", "function_call", "refusal")
    if role == "user":
        return common.message_of(message, role, [*map(_part, message.parts("content"))])
    if role == "assistant":
        return common.message_of(message, role, list(_assistant_blocks(message)))
    # A `function` message has no id, and answers the call of its name.
    result = common.result_of(message.text_if_any("tool_call_id"), message, _output(message))
    return Msg(content=[result])


def _assistant_blocks(message: Fields) -> Iterator[Block]:
    if thinking := message.text_if_any("reasoning_content") or message.text_if_any("reasoning"):
        yield ThinkingBlock(thinking=thinking)
    yield from map(_part, message.parts("content"))
    if refusal := message.text_if_any("refusal"):
        yield TextBlock(text=refusal)
    yield from map(_call, message.objects("tool_calls"))
    if message.peek("function_call"):
        yield common.call_of("", message.object("function_call"), "arguments")


def _call(call: Fields) -> ToolCallBlock:
    id = call.text_if_any("id")
    if call.take("type") != "custom":
        return common.call_of(id, call.object("function"), "arguments")
    # Its input is free text, and every other API takes only an object.
    custom = call.object("custom")
    input = dump_json({"input": custom.text("input")})
    return ToolCallBlock(id=id, name=custom.text("name"), input=input)


def _output(message: Fields) -> Output:
    """Programs often store what a tool returned, and not the text that they made of it."""
    match message.peek("content"):
        case None:
            return ""
        case [{"type": kind}, *_] if kind in _PART_TYPES:
            return join_output([*map(_part, message.parts("content"))])
    return message.as_json("content")


def _part(part: Fields) -> Content:
    match kind := part.text("type"):
        case "text" | "refusal":
            return TextBlock(text=part.text(kind))
        case "image_url" if isinstance(part.peek(kind), str):
            return common.from_url(part, kind)
        case "image_url":
            return common.from_url(part.object(kind), "url")
        case "input_audio":
            audio = part.object(kind)
            return common.from_base64(audio, audio.text("data"), f"audio/{audio.text('format')}")
        case "file":
            return _file(part.object(kind))
    raise part.unknown_type(kind)


def _file(file: Fields) -> Content:
    if not (data := file.peek("file_data")):
        raise common.file_at_provider(file)
    name = file.text_if_any("filename")
    if str(data).startswith(("data:", "https://", "http://")):
        return common.from_url(file, "file_data", common.PDF, name)
    media_type = mimetypes.guess_type(name)[0] or common.PDF
    return common.from_base64(file, file.text("file_data"), media_type, name)
