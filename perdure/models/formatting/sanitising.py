"""Values made acceptable to every provider."""

import hashlib
import json
import re
from functools import lru_cache
from typing import Any

from perdure.core.base_record import Json
from perdure.core.errors import InputRefused
from perdure.core.records.limits import DEEPEST_JSON, Limits
from perdure.core.text import scrub
from perdure.core.turns.arguments import parse_arguments

PORTABLE_ID = re.compile(r"[A-Za-z0-9_-]{1,40}")
_UNPORTABLE = re.compile(r"[^A-Za-z0-9_-]")
# The size of a stored call was judged when it was made, perhaps under other limits.
_ANY_SIZE = Limits(call_input_bytes=2**31, json_depth=DEEPEST_JSON)


def clean(text: str) -> str:
    """Replace lone surrogates, which the SDKs cannot encode, and NULs, which servers reject."""
    return scrub(text).replace("\0", "\ufffd")


def clean_json(value: Any) -> Any:
    if isinstance(value, str):
        return clean(value)
    if isinstance(value, dict):
        return {clean_json(key): clean_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [clean_json(item) for item in value]
    return value


def fingerprint(text: str) -> str:
    return hashlib.sha256(text.encode("utf-8", "surrogatepass")).hexdigest()


def portable_name(name: str) -> str:
    return _UNPORTABLE.sub("_", name[:64]) or "unnamed"


def portable_id(call_id: str, taken: set[str], form: re.Pattern[str]) -> str:
    """`call_id`, or if that is taken or has the wrong form, nine characters derived from it."""
    while call_id in taken or not form.fullmatch(call_id):
        call_id = fingerprint(call_id)[:9]
    taken.add(call_id)
    return call_id


def portable_arguments(raw: str) -> tuple[str, Json]:
    """A call's input as text and as an object, which is shared. Unreadable input becomes `{}`."""
    # Every step replays all earlier calls, so remember those that cost little to keep.
    return _remembered_arguments(raw) if len(raw) <= 1024 else _arguments(raw)


def _arguments(raw: str) -> tuple[str, Json]:
    try:
        value = clean_json(parse_arguments(raw, _ANY_SIZE))
    except InputRefused:
        return "{}", {}
    try:
        untouched = json.loads(raw) == value
    except ValueError:
        untouched = False
    return raw if untouched else json.dumps(value, ensure_ascii=False), value


_remembered_arguments = lru_cache(maxsize=8192)(_arguments)
