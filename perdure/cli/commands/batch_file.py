"""Reading the JSON Lines file of a batch. All of it is checked before anything starts."""

import json
from typing import Any, NamedTuple

from perdure import settings
from perdure.cli.terminal import user_input
from perdure.core.base_record import Json
from perdure.core.errors import ConfigurationError, InputRefused
from perdure.core.inputs import read_messages
from perdure.core.records.limits import Limits

_FORM = 'Write each item on one line, as a "string" or an {object}.'


class Line(NamedTuple):
    number: int
    input: Any
    passed_on: Json
    """What the line's result repeats, so that the two can be joined."""


def read(path: str) -> list[Line]:
    name, limits, lines = "stdin" if path == "-" else path, settings.limits(), []
    # Not `splitlines`, which also splits at characters that a JSON string may hold as they are.
    for number, text in enumerate(user_input.read_text(path).split("\n"), 1):
        # Files that were joined into one each bring their byte order mark.
        if text := text.lstrip("\ufeff").strip():
            try:
                lines.append(_line(number, text, limits))
            except InputRefused as error:
                raise ConfigurationError(f"{name}, line {number}: {error}") from None
    if not lines:
        raise ConfigurationError(f"{name} has no items. {_FORM}")
    return lines


def _line(number: int, text: str, limits: Limits) -> Line:
    try:
        value = json.loads(text)
    except json.JSONDecodeError as error:
        raise InputRefused(f"It is not JSON ({error.msg}, column {error.colno}). {_FORM}") from None
    except (ValueError, RecursionError):
        raise InputRefused(f"It is nested too deeply, or has too long a number. {_FORM}") from None
    match value:
        case str():
            line = Line(number, value, {})
        case {"input": input, **others}:
            others.pop("id", None)
            line = Line(number, input, {"fields": others} if others else {})
        case {"role": _, "content": _}:
            line = Line(number, value, {})
        case dict():  # a record, which the model reads exactly as it was written
            line = Line(number, text, {})
        case _:
            kind = "a list" if isinstance(value, list) else json.dumps(value)
            raise InputRefused(f"It is {kind}. {_FORM}")
    if not read_messages(line.input, limits) or not str(line.input).strip():
        raise InputRefused("Its input is empty. Give one, or remove the line.")
    if isinstance(value, dict) and "id" in value:
        line.passed_on["id"] = value["id"]
    return line
