"""Perdure's content as the values in a `UIMessage`."""

import json
import math
from typing import Any

from perdure.core.base_record import Json
from perdure.core.messages import Block, DataBlock, Output, text_of

_LARGEST_EXACT = 2**53


def parts_of(blocks: list[Block]) -> list[Json]:
    return list(map(_part, blocks))


def value_of(output: Output) -> Any:
    """A call's input or result. An object or an array is given as such, and not as its text."""
    if not isinstance(output, str):
        return list(map(_part, output))
    try:
        value = json.loads(output, parse_int=_integer, parse_float=_float, parse_constant=_float)
    except (ValueError, RecursionError):
        return output
    return value if isinstance(value, dict | list) else output


def _part(block: Block) -> Json:
    if not isinstance(block, DataBlock):
        return {"type": "text", "text": text_of([block])}
    source = block.source
    url = source.url or f"data:{source.media_type};base64,{source.data}"
    name = {"filename": block.name} if block.name else {}
    return {"type": "file", "mediaType": source.media_type, "url": url, **name}


def _integer(digits: str) -> int | str:
    """JavaScript would round a large one, and a person would approve a number that is not there."""
    return int(digits) if abs(int(digits)) <= _LARGEST_EXACT else digits


def _float(literal: str) -> float | str:
    return float(literal) if math.isfinite(float(literal)) else literal
