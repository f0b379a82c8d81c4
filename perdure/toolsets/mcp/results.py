"""What the model gets to see of a server's result: all of it, and each thing once."""

import json
from typing import Any

import mcp_types as wire

from perdure import Content, DataBlock, DataSource, TextBlock, ToolChunk
from perdure.extending import redact

_Part = str | DataBlock
_ATTACHED = "<attached>"
# Base64 that is shorter than this could be an ordinary word of the text.
_SHORTEST_PAYLOAD = 32
_DESCRIBE_A_BLOCK = {"type", "mimeType", "mime_type", "format", "annotations", "_meta", "meta"}


def chunk_of(result: wire.CallToolResult) -> ToolChunk:
    parts = [_part(item) for item in result.content]
    data = result.structured_content
    if data is not None:
        parts += _attachments_in(data, known=_payloads(parts))
    payloads = _payloads(parts)
    parts = [_without(payloads, part) if isinstance(part, str) else part for part in parts]
    if data is not None and not _repeats(shown := _without(payloads, data), parts):
        parts.append(json.dumps(shown, ensure_ascii=False))
    blocks: list[Content] = []
    for part in parts:
        if isinstance(part, str):
            gap = "\n" if blocks and isinstance(blocks[-1], TextBlock) else ""
            blocks.append(TextBlock(text=gap + (redact(part) if result.is_error else part)))
        else:
            blocks.append(part)
    if result.is_error:  # which is often an exception's text, as the server's SDK caught it
        return ToolChunk(blocks, "error", private=True)
    return ToolChunk(blocks, metadata=None if data is None else {"structured_content": data})


def _part(item: wire.ContentBlock) -> _Part:
    match item:
        case wire.TextContent():
            return item.text
        case wire.ImageContent() | wire.AudioContent():
            return DataBlock(source=DataSource(media_type=item.mime_type, data=item.data))
        case wire.ResourceLink():
            return f"[Resource {item.name}: {item.uri}] {item.description or ''}".rstrip()
    if isinstance(resource := item.resource, wire.TextResourceContents):
        return f"[Resource {resource.uri}]\n{resource.text}"
    media_type = resource.mime_type or "application/octet-stream"
    return DataBlock(
        name=resource.uri, source=DataSource(media_type=media_type, data=resource.blob)
    )


def _payloads(parts: list[_Part]) -> set[str]:
    return {part.source.data for part in parts if isinstance(part, DataBlock) and part.source.data}


def _attachments_in(data: Any, known: set[str]) -> list[DataBlock]:
    """The images and sounds that only the structured content has. They are added to `known`."""
    match data:
        case {"type": "image" | "audio", "data": str(payload), "mimeType": str(media_type)}:
            if payload in known:
                return []
            known.add(payload)
            return [DataBlock(source=DataSource(media_type=media_type, data=payload))]
        case dict() | list():
            items = data.values() if isinstance(data, dict) else data
            return [block for item in items for block in _attachments_in(item, known)]
    return []


def _without(payloads: set[str], data: Any) -> Any:
    """`data` with a note for the base64 of each attachment, also where it is part of a text."""
    if isinstance(data, dict):
        return {key: _without(payloads, item) for key, item in data.items()}
    if isinstance(data, list):
        return [_without(payloads, item) for item in data]
    if isinstance(data, str):
        for payload in payloads:
            if data == payload or len(payload) >= _SHORTEST_PAYLOAD:
                data = data.replace(payload, _ATTACHED)
    return data


def _repeats(data: Any, parts: list[_Part]) -> bool:
    """Whether structured content says nothing that the other parts do not."""
    texts = [part for part in parts if isinstance(part, str)]
    shown = {_canonical(form) for text in texts for form in (text, _parsed(text))}

    def is_shown(value: Any) -> bool:
        if value == _ATTACHED or _canonical(value) in shown:
            return True
        if isinstance(value, list):  # servers send a list as one text for each item
            return bool(value) and all(map(is_shown, value))
        if not isinstance(value, dict):
            return False
        # They also wrap a value in an object, as in {"result": 5}, or repeat a whole block.
        is_block = value.get("type") == "text" or _ATTACHED in value.values()
        rest = [item for key, item in value.items() if not (is_block and key in _DESCRIBE_A_BLOCK)]
        return len(rest) == 1 and is_shown(rest[0])

    return is_shown(data) or (data == {} and bool(parts))


def _parsed(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


def _canonical(value: Any) -> str:
    return json.dumps(value, sort_keys=True)
