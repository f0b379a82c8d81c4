"""A call's input, by itself or beside that of an earlier call."""

import json
from typing import Any, NamedTuple

from perdure import InputRefused, Json, Limits
from perdure.extending import dump_json, parse_arguments
from perdure.gateway.console.formats import words

_GIST_LENGTH = 120


class Argument(NamedTuple):
    label: str
    text: str
    is_json: bool


class Pair(NamedTuple):
    """One argument of two calls. None stands for a call that does not give it."""

    label: str
    earlier: Argument | None
    later: Argument | None
    differs: bool


def parsed(raw: str) -> Json | None:
    try:
        return parse_arguments(raw, Limits())
    except InputRefused:
        return None


def arguments(raw: str) -> list[Argument]:
    """All of an input, with nothing cut short or rounded."""
    if (input := parsed(raw)) is None:
        return [Argument("Input", raw, is_json=True)]
    return [_argument(words(name), value) for name, value in input.items()]


def gist(raw: str) -> str:
    """The start of an input, for a line that unfolds to the rest."""
    pairs = (f"{one.label}: {one.text[:_GIST_LENGTH]}" for one in arguments(raw))
    text = " ".join(", ".join(pairs).split())
    return text if len(text) <= _GIST_LENGTH else f"{text[:_GIST_LENGTH]}…"


def compared(earlier: str, later: str) -> list[Pair]:
    """Two inputs, argument by argument. There are no pairs if one is cut short, and unreadable."""
    old, new = parsed(earlier), parsed(later)
    if old is None or new is None:
        return []

    def pair(name: str) -> Pair:
        label = words(name)
        before, after = (_argument(label, one[name]) if name in one else None for one in (old, new))
        is_same = before is not None and after is not None and _is_same(old[name], new[name])
        return Pair(label, before, after, differs=not is_same)

    return [pair(name) for name in new | old]


def _is_same(one: Any, other: Any) -> bool:
    """24 and 24.0 are the same amount. Python also takes `true` for 1, which a tool may not."""
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() == other.keys() and all(_is_same(one[key], other[key]) for key in one)
    if isinstance(one, list) and isinstance(other, list):
        return len(one) == len(other) and all(map(_is_same, one, other))
    return bool(one == other) and isinstance(one, bool) == isinstance(other, bool)


def _argument(label: str, value: Any) -> Argument:
    if isinstance(value, str) and value.strip():
        return Argument(label, value, is_json=False)
    if (exact := dump_json(value)) != json.dumps(value, ensure_ascii=False):  # that loses digits
        return Argument(label, exact, is_json=True)
    return Argument(label, json.dumps(value, ensure_ascii=False, indent=2), is_json=True)
