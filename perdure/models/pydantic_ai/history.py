"""The conversation as pydantic-ai's messages, with the parts of each response as they came.

A block's extras have its `parts`: each by its place in the response, and without the content that
the block has itself. They also name the `response`, since one turn may hold several.
"""

import base64
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from operator import itemgetter
from typing import Any

from pydantic import ConfigDict, TypeAdapter, ValidationError
from pydantic_ai import messages as theirs
from pydantic_ai.models import Model

from perdure.core.base_record import Json
from perdure.core.messages import Msg, ResultState
from perdure.models.formatting.attachments import Part, text_only
from perdure.models.formatting.conversation import (
    ModelTurn,
    Piece,
    ProviderTool,
    SentCall,
    Thinking,
    UserTurn,
    arrange,
)
from perdure.models.formatting.provider_extras import Provenance
from perdure.models.formatting.sanitising import PORTABLE_ID, clean_json

_PARTS = TypeAdapter(
    list[theirs.ModelResponsePart],
    config=ConfigDict(ser_json_bytes="base64", val_json_bytes="base64"),
)
_STRICTEST_ID = re.compile(r"[A-Za-z0-9]{9}")


def stored(part: theirs.ModelResponsePart, *, has_block: bool) -> Json:
    """A part as JSON, for the extras of its own block or of a neighbour."""
    if isinstance(part, theirs.ToolCallPart):
        part = replace(part, args=None)
    elif isinstance(part, theirs.FilePart):
        part = replace(part, content=theirs.BinaryContent(b"", media_type=part.content.media_type))
    elif isinstance(part, theirs.TextPart | theirs.ThinkingPart) and has_block:
        part = replace(part, content="")
    fields: Json = _PARTS.dump_python([part], mode="json")[0]
    return {name: v for name, v in fields.items() if v is not None or name == "content"}


def history(messages: Sequence[Msg], model: Model, origin: Provenance) -> list[theirs.ModelMessage]:
    profile = model.profile
    is_strict = profile.get("tool_call_id_length") or profile.get(
        "restricts_tool_call_id_characters"
    )
    result: list[theirs.ModelMessage] = []
    for turn in arrange(messages, _STRICTEST_ID if is_strict else PORTABLE_ID):
        if isinstance(turn, UserTurn):
            result.append(theirs.ModelRequest([theirs.UserPromptPart(_content(turn.parts))]))
            continue
        response = theirs.ModelResponse(_parts(turn, origin))
        if any(origin.unpack(piece.extras) for piece in turn.pieces):
            response.model_name, response.provider_name = model.model_name, model.system
            response.provider_url = model.base_url
        result.append(response)
        if turn.calls:
            result.append(theirs.ModelRequest([_result(call) for call in turn.calls]))
    return result


def _parts(turn: ModelTurn, origin: Provenance) -> list[theirs.ModelResponsePart]:
    responses: dict[object, list[tuple[int, theirs.ModelResponsePart]]] = {}
    for at, piece in enumerate(turn.pieces):
        kept = origin.unpack(piece.extras)
        if placed := _as_it_came(piece, kept):
            responses.setdefault(kept["response"], []).extend(placed)
        else:
            responses[at] = [(0, part) for part in _without_extras(piece)]
    return [part for placed in responses.values() for _, part in sorted(placed, key=itemgetter(0))]


def _as_it_came(piece: Piece, kept: Json) -> list[tuple[int, theirs.ModelResponsePart]]:
    try:
        parts = _PARTS.validate_python(clean_json([part for _, part in kept.get("parts", ())]))
    except ValidationError:  # Another release of pydantic-ai stored them.
        return []
    if not parts:
        return []
    own: Any = parts[0]
    if isinstance(piece, SentCall):
        own.tool_name, own.args, own.tool_call_id = piece.name, piece.input, piece.id
    elif not isinstance(piece, ProviderTool):
        own.content = piece.text
    elif piece.block.state == ResultState.INTERRUPTED:  # No provider takes a use with no result.
        return []
    elif isinstance(own, theirs.FilePart):
        if not (piece.files and (data := piece.files[0].source.data)):
            return []
        own.content = theirs.BinaryContent(
            base64.b64decode(data), media_type=own.content.media_type
        )
    return [(at, part) for (at, _), part in zip(kept["parts"], parts, strict=True)]


def _without_extras(piece: Piece) -> Iterator[theirs.ModelResponsePart]:
    if isinstance(piece, SentCall):
        yield theirs.ToolCallPart(piece.name, piece.input, piece.id)
    elif not isinstance(piece, Thinking):
        yield theirs.TextPart(piece.text)


def _result(call: SentCall) -> theirs.ToolReturnPart:
    # Bedrock refuses blank text.
    content = _content(call.result) or ("The call failed." if call.failed else "[No output.]")
    outcome: Any = "failed" if call.failed else "success"
    return theirs.ToolReturnPart(call.name, content, call.id, outcome=outcome)


def _content(parts: list[Part]) -> str | list[str | theirs.BinaryContent]:
    items = [_item(part) for part in parts]
    texts: list[Part] = [item for item in items if isinstance(item, str)]
    return text_only(texts) or "" if len(texts) == len(items) else items


def _item(part: Part) -> str | theirs.BinaryContent:
    if isinstance(part, str):
        return part
    # Given a URL, pydantic-ai would fetch it from the worker, inside the worker's network.
    if part.data is None:
        return part.note()
    try:
        data = base64.b64decode("".join(part.data.split()), validate=True)
    except ValueError:
        return part.note("Its data is not valid base64.")
    return theirs.BinaryContent(data, media_type=part.media_type)
