"""Perdure's own messages, as `Msg` objects or as their JSON."""

from pydantic import ValidationError

from perdure.core.base_record import explain
from perdure.core.messages import BLOCK, Block, Msg
from perdure.importing.common_parts import require_content
from perdure.importing.fields import CHECK_FORMAT, Fields

_HEAD = Msg.model_fields.keys() - {"role", "content"}


def read_message(message: Fields) -> Msg:
    role = message.role("user", "assistant") if "role" in message else "user"
    require_content(message, "content")
    head = {key: value for key in _HEAD if (value := message.take(key)) is not None}
    blocks = [*map(_block, message.parts("content"))]
    try:
        return Msg.model_validate({"name": role, "role": role, "content": blocks} | head)
    except ValidationError as error:
        raise _malformed(message, error) from None


def _block(part: Fields) -> Block:
    try:
        block = BLOCK.validate_python(part.left)
    except ValidationError as error:
        raise _malformed(part, error) from None
    for key in type(block).model_fields:
        part.take(key)
    return block


def _malformed(fields: Fields, error: ValidationError) -> Exception:
    return fields.refuse(f"is malformed: {explain(error)}. {CHECK_FORMAT}")
