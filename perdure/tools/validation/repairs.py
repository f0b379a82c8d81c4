"""Repairing the slips in an input that lose nothing, such as "5" for an integer."""

import json
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from jsonschema import ValidationError

from perdure.core.errors import InputRefused
from perdure.core.records.limits import Limits
from perdure.core.turns.arguments import parse_json
from perdure.tools.validation.schema_keywords import NullForDefault

Location = tuple[str | int, ...]
_OMIT = object()
# One repair can uncover the next, as in a list given as text that holds numbers given as text.
_MOST_ROUNDS = 8
_CONTAINER = re.compile(r'\s*"*[\[{]')
_JSON_TYPES: dict[type, set[str]] = {
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number"},
    list: {"array"},
    dict: {"object"},
    type(None): {"null"},
}


@dataclass(frozen=True)
class Edit:
    """Another value for one place in a JSON value."""

    location: Location
    value: Any


def repair(
    value: Any, check: Callable[[Any], object], find_repairs: Callable[[Any], list[Edit]]
) -> Any:
    """`value` itself if it passes `check`, and otherwise a repaired copy that does.

    Raises:
        InputRefused: With what is still wrong once all that can be repaired has been.
    """
    for _ in range(_MOST_ROUNDS):
        try:
            check(value)
            return value
        except InputRefused:
            if not (edits := find_repairs(value)):
                raise
            value = edited(value, edits)
    check(value)
    return value


def repair_for(error: ValidationError, limits: Limits) -> Edit | None:
    """The edit that answers one violation of a schema, if there is one that loses nothing."""
    location = tuple(error.absolute_path)
    if isinstance(error.cause, NullForDefault):
        return Edit(location, _OMIT)
    # A violation of `propertyNames` has the key as its instance, and the object as its location.
    if not isinstance(error.instance, str) or "propertyNames" in error.absolute_schema_path:
        return None
    try:
        meant = _decode(error.instance, limits)
    except InputRefused:
        return None
    wanted: Any = error.validator_value
    wanted = wanted if isinstance(wanted, list) and error.validator != "const" else [wanted]
    if error.validator == "type":
        fits = any(name in wanted for name in _JSON_TYPES.get(type(meant), ()))
    else:
        is_choice = error.validator in ("enum", "const")
        fits = is_choice and any(type(one) is type(meant) and one == meant for one in wanted)
    return Edit(location, meant) if fits else None


def edited(value: Any, edits: Iterable[Edit]) -> Any:
    """A copy of `value` with the edits made. Of two for one place, the first counts."""
    inner: dict[str | int, list[Edit]] = {}
    for edit in edits:
        if not edit.location:
            return edit.value
        inner.setdefault(edit.location[0], []).append(Edit(edit.location[1:], edit.value))
    if not inner:
        return value
    if isinstance(value, list):
        return [edited(item, inner.get(index, ())) for index, item in enumerate(value)]
    members = ((key, edited(item, inner.get(key, ()))) for key, item in value.items())
    return {key: item for key, item in members if item is not _OMIT}


def _decode(text: str, limits: Limits) -> Any:
    """The JSON value that `text` spells. A scalar must be spelled just as it would be written."""
    value = parse_json(text, limits)
    if _CONTAINER.match(text):
        return _decode(value, limits) if isinstance(value, str) else value
    if json.dumps(value) != text:
        raise InputRefused(f"{text!r} is more than a value in quotes.")
    return value
