"""What the providers' formats have in common: a message's head, calls, results and attachments."""

import base64
from pathlib import PurePosixPath

from perdure.core.messages import (
    Block,
    DataBlock,
    DataSource,
    Msg,
    Output,
    ResultState,
    ToolCallBlock,
    ToolResultBlock,
)
from perdure.importing.fields import CHECK_FORMAT, Fields

PDF = "application/pdf"
_IMAGE_TYPES = {".png": "image/png", ".gif": "image/gif", ".webp": "image/webp"}


def message_of(message: Fields, role: str, blocks: list[Block]) -> Msg:
    """An id may be empty or taken here. `Transcript` then gives it another."""
    head = {"id": message.text_if_any("id"), "name": message.text_if_any("name") or role}
    return Msg.model_validate(head | {"role": role, "content": blocks})


def require_content(message: Fields, *keys: str) -> None:
    """A message that has none of these has its words under a key that is not known."""
    if not any(key in message for key in keys):
        raise message.refuse(f"has no content. Give it some, or leave it out. {CHECK_FORMAT}")


def call_of(id: str, fields: Fields, input_key: str) -> ToolCallBlock:
    input = "{}" if fields.peek(input_key) is None else fields.as_json(input_key)
    return ToolCallBlock(id=id, name=fields.text("name"), input=input)


def result_of(id: str, fields: Fields, output: Output) -> ToolResultBlock:
    state = ResultState.ERROR if fields.take("is_error") else ResultState.SUCCESS
    return ToolResultBlock(id=id, name=fields.text_if_any("name"), output=output, state=state)


def from_url(fields: Fields, key: str, media_type: str = "", name: str = "") -> DataBlock:
    """An image, unless `media_type` says otherwise. A data URL says for itself."""
    url = fields.text(key)
    if url.startswith("data:"):
        header, _, data = url.removeprefix("data:").partition(",")
        if header.lower().endswith(";base64"):
            return from_base64(fields, data, header[: -len(";base64")], name)
        return DataBlock.from_url(url, header or "text/plain", name or None)
    if not url.startswith(("https://", "http://")):
        raise fields.refuse("has a URL that no provider can fetch. Give an HTTP or a data URL.")
    # No provider is told the type of an image that it fetches, so a wrong guess does no harm.
    suffix = PurePosixPath(url.partition("?")[0]).suffix.lower()
    media_type = media_type or _IMAGE_TYPES.get(suffix, "image/jpeg")
    return DataBlock.from_url(url, media_type, name or None)


def from_base64(fields: Fields, data: str, media_type: str, name: str = "") -> DataBlock:
    data = "".join(data.split())
    try:
        base64.b64decode(data, validate=True)
    except ValueError:
        raise fields.refuse(
            "has data that is not base64, and may have been cut short. "
            "Give all of it, or leave the part out."
        ) from None
    return DataBlock(name=name or None, source=DataSource(media_type=media_type, data=data))


def file_at_provider(fields: Fields) -> Exception:
    return fields.refuse(
        "names a file that only its provider has. Give the file's data, or leave the part out."
    )
