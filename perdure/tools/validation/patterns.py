"""The regular expressions of JSON Schemas.

JSON Schema says that a pattern is ECMA-262, but most authors of Python tools write theirs for
`re`, where `\\d` and `$` mean something slightly different. So a pattern is read by the first of
these that can compile it: Python's `re`, ECMA-262, and the Rust dialect that pydantic uses.
"""

import re
from collections.abc import Callable
from functools import lru_cache

import regress
from pydantic_core import SchemaError, SchemaValidator, core_schema

from perdure.core.text import scrub

_Matcher = Callable[[str], object]


def matches(pattern: str, text: str) -> bool:
    """Whether `pattern` is found anywhere in `text`."""
    if (matcher := _compile(pattern)) is None:
        raise ValueError(f"{pattern!r} is not a regular expression")
    return bool(matcher(text))


def is_pattern(pattern: str) -> bool:
    return _compile(pattern) is not None


def suits_pydantic(pattern: str) -> bool:
    """Whether pydantic can check this pattern itself, in a dialect that its author could mean."""
    return bool(_python(pattern) and _rust(pattern))


@lru_cache(maxsize=1024)
def _compile(pattern: str) -> _Matcher | None:
    if matcher := _python(pattern) or _ecma(pattern, "u") or _rust(pattern):
        return matcher
    # Without the Unicode flag ECMA-262 forgives needless escapes, but takes \p{L} for "p{L}".
    return None if re.search(r"\\[pPu]\{", pattern) else _ecma(pattern, "")


def _python(pattern: str) -> _Matcher | None:
    try:
        return re.compile(pattern).search
    except (re.error, OverflowError):
        return None


def _ecma(pattern: str, flags: str) -> _Matcher | None:
    try:
        regex = regress.Regex(scrub(pattern), flags)
    except regress.RegressError:
        return None
    return lambda text: regex.find(scrub(text)) is not None


def _rust(pattern: str) -> _Matcher | None:
    try:
        return SchemaValidator(core_schema.str_schema(pattern=pattern)).isinstance_python
    except SchemaError:
        return None
