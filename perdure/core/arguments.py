"""Reading a call's input, strictly."""

import json
import math
import re
from typing import Any

from perdure.core.errors import InputRefused
from perdure.core.limits import Limits
from perdure.core.record import Json
from perdure.core.text import clip, unfence

_STRING_OR_TRAILING_COMMA = re.compile(r'("(?:[^"\\]++|\\.)*+"?)|,(?=\s*+[}\]])', re.DOTALL)


def parse_arguments(raw: str, limits: Limits) -> Json:
    """Parse `raw` to an object, repairing only slips that lose nothing.

    Raises:
        InputRefused: With a message for the model.
    """
    try:
        try:
            value = _load(raw)
        except json.JSONDecodeError:
            repaired = _STRING_OR_TRAILING_COMMA.sub(r"\1", unfence(raw))
            value = _load(repaired.strip() or "{}")
    except RecursionError:
        raise limits.exceeded("json_depth", "The nesting of the input") from None
    except ValueError as error:
        raise InputRefused(f"The input is not valid JSON: {error}.") from None
    if not isinstance(value, dict):
        raise InputRefused("The input must be a JSON object.")
    limits.check_json(value, "the input", "call_input_bytes")
    return value


def _load(text: str) -> Any:
    return json.loads(text, object_pairs_hook=_unique, parse_float=_finite, parse_constant=_finite)


def _unique(pairs: list[tuple[str, Any]]) -> Json:
    # With a repeated key, a person could approve one value while the tool gets the other.
    result: Json = {}
    for key, value in pairs:
        if key in result:
            raise ValueError(f"the key {clip(key, 80)!r} appears twice")
        result[key] = value
    return result


def _finite(literal: str) -> float:
    if not math.isfinite(number := float(literal)):
        raise ValueError(f"{clip(literal, 40)} is not a finite number")
    return number
