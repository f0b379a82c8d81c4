"""Reading and writing a call's input as JSON text, without losing anything."""

import json
import math
import re
from decimal import Decimal
from typing import Any, Self

from perdure.core.base_record import Json
from perdure.core.errors import InputRefused
from perdure.core.records.limits import Limits
from perdure.core.text import clip, unfence

_STRING_OR_TRAILING_COMMA = re.compile(r'("(?:[^"\\]++|\\.)*+"?)|,(?=\s*+[}\]])', re.DOTALL)
_CONTROL_OTHER_THAN_SPACING = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f]")
# Python sets the same limit for an integer, since arithmetic on longer ones is slow.
_MOST_DIGITS = 4300


class ExactFloat(float):
    """A JSON number with digits that a float forgets, such as `19.90` or thirty decimals.

    It is a float to all who read it, but it prints as it was written. Pydantic makes a `Decimal`
    from a float's text, so a `Decimal` parameter gets every digit.
    """

    __slots__ = ("_literal",)
    _literal: str

    def __new__(cls, literal: str) -> Self:
        number = super().__new__(cls, literal)
        number._literal = str(literal)
        return number

    def __repr__(self) -> str:
        return self._literal


def parse_arguments(raw: str, limits: Limits) -> Json:
    """Parse `raw` to an object, repairing only slips that lose nothing.

    Raises:
        InputRefused: With a message for the model.
    """
    value = parse_json(raw, limits) if unfence(raw).strip() else {}
    while isinstance(value, str) and value.lstrip().startswith(("{", '"')):  # encoded twice
        value = parse_json(value, limits)
    if value is None:  # some models write this for a tool that needs no arguments
        return {}
    if not isinstance(value, dict):
        raise InputRefused("The input must be a JSON object.")
    return value


def parse_json(raw: str, limits: Limits) -> Any:
    """Parse any JSON value, despite a code fence, trailing commas, or line breaks in strings.

    Raises:
        InputRefused: With a message for the model.
    """
    try:
        try:
            value = _load(raw)
        except json.JSONDecodeError:
            repaired = _STRING_OR_TRAILING_COMMA.sub(r"\1", unfence(raw)).strip()
            value = _load(repaired, strict=bool(_CONTROL_OTHER_THAN_SPACING.search(repaired)))
    except RecursionError:
        raise limits.exceeded("json_depth", "The nesting of the input") from None
    except ValueError as error:
        raise InputRefused(f"The input is not valid JSON: {error}.") from None
    limits.check_json(value, "the input", "call_input_bytes")
    return value


def is_json_object(raw: str) -> bool:
    """Whether any JSON parser reads `raw` as an object, with no repair."""
    try:
        return isinstance(json.loads(raw), dict)
    except ValueError:
        return False


def dump_json(value: Any) -> str:
    """Like `json.dumps`, but an `ExactFloat` or a `Decimal` is a number with all its digits."""
    if not has_exact_numbers(value):
        return json.dumps(value, ensure_ascii=False)
    if isinstance(value, dict):
        members = (f"{dump_json(str(key))}: {dump_json(item)}" for key, item in value.items())
        return "{" + ", ".join(members) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(dump_json, value)) + "]"
    return str(value)


def has_exact_numbers(value: Any) -> bool:
    if isinstance(value, dict | list | tuple):
        return any(map(has_exact_numbers, value.values() if isinstance(value, dict) else value))
    return isinstance(value, ExactFloat | Decimal)


def with_plain_floats(value: Any) -> Any:
    """`value` with a true float for each number that a float holds, as it holds `19.90`.

    This is for code that takes plain JSON, some of which refuses a subclass of float.
    """
    if isinstance(value, ExactFloat):
        return float(value) if decimal_of(value) == decimal_of(float(value)) else value
    if type(value) is dict:
        return {key: with_plain_floats(item) for key, item in value.items()}
    return [with_plain_floats(item) for item in value] if type(value) is list else value


def decimal_of(number: float) -> Decimal:
    """A number as it was written, and not the binary fraction nearest to that."""
    return Decimal(str(number) if isinstance(number, float) else number)


def _load(text: str, *, strict: bool = True) -> Any:
    return json.loads(
        text, object_pairs_hook=_unique, parse_float=_number, parse_constant=_number, strict=strict
    )


def _unique(pairs: list[tuple[str, Any]]) -> Json:
    # With a repeated key, a person could approve one value while the tool gets the other.
    result: Json = {}
    for key, value in pairs:
        if key in result:
            raise ValueError(f"the key {clip(key, 80)!r} appears twice")
        result[key] = value
    return result


def _number(literal: str) -> float:
    if not math.isfinite(number := float(literal)):
        raise ValueError(f"{clip(literal, 40)} is not a finite number")
    if len(literal) > _MOST_DIGITS:
        raise ValueError(f"{clip(literal, 40)} has over {_MOST_DIGITS} digits")
    # A zero may have any exponent, as in 1e-999999999, which exact arithmetic would never finish.
    is_plain = repr(number) == literal or (number == 0 and "e" in literal.lower())
    return number if is_plain else ExactFloat(literal)
