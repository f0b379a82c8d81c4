"""What the regular expression of a JSON Schema means, and which engine can match it.

JSON Schema says that a pattern is ECMA-262, but most authors of Python tools write theirs for
`re`, where `\\d` and `$` mean something slightly different. So a pattern is read by the first of
these that can compile it: Python's `re`, ECMA-262, and the Rust dialect that pydantic uses.

The first two backtrack, which can take exponential time. Rust's engine takes linear time, so it
stands in for `re` wherever the two are sure to agree.

This file is also the program of the processes in `patterns`, so it imports nothing of Perdure's.
"""

import json
import re
import signal
import sys
import time
from collections.abc import Callable
from functools import lru_cache

import regress
from pydantic_core import SchemaError, SchemaValidator, core_schema

Matcher = Callable[[str], object]

# Syntax that both `re` and Rust may accept, each in its own sense.
_AMBIGUOUS = re.compile(
    r"""
      \(\?[^:P]                                         # flags
    | \[ \^? \]? (?:\\.|[^]\\[])* \[ | && | -- | ~~     # sets within sets, and operations on them
    | \[\^?\]                                           # a set that opens with a bracket
    | \\[<>B] | \\b\{                                   # kinds of word boundary
    | (?<!\\)[*+?}]\+ | \\\\[*+?}]\+                    # possessive repeats
    | \{(?!\d+(?:,\d*)?\})                              # braces that are not plainly a count
    """,
    re.VERBOSE | re.DOTALL,
)
_UNICODE_CLASS = re.compile(r"\\[bdDwW]")
# Only `re` takes the first four for spaces, and Rust cannot be given a lone surrogate.
_AMBIGUOUS_CHARACTER = re.compile("[\x1c-\x1f\ud800-\udfff]")
_SURROGATE = re.compile("[\ud800-\udfff]")


def is_pattern(pattern: str) -> bool:
    return _compile(pattern) is not None


def suits_pydantic(pattern: str) -> bool:
    """Whether pydantic can check this pattern itself, in a dialect that its author could mean."""
    return bool(_python(pattern) and _rust(pattern))


def linear_matcher(pattern: str, text: str) -> Matcher | None:
    """A matcher that does not backtrack, if one gives the right answer for this text."""
    if _AMBIGUOUS_CHARACTER.search(text) or (text.endswith("\n") and "$" in pattern):
        return None
    if not text.isascii() and _UNICODE_CLASS.search(pattern):
        return None
    return _stand_in(pattern)


@lru_cache(maxsize=1024)
def _stand_in(pattern: str) -> Matcher | None:
    return _rust(pattern) if _python(pattern) and not _AMBIGUOUS.search(pattern) else None


@lru_cache(maxsize=1024)
def _compile(pattern: str) -> Matcher | None:
    if matcher := _python(pattern) or _ecma(pattern, "u") or _rust(pattern):
        return matcher
    # Without the Unicode flag ECMA-262 forgives needless escapes, but takes \p{L} for "p{L}".
    return None if re.search(r"\\[pPu]\{", pattern) else _ecma(pattern, "")


def _python(pattern: str) -> Matcher | None:
    try:
        return re.compile(pattern).search
    except (re.error, OverflowError):
        return None


def _ecma(pattern: str, flags: str) -> Matcher | None:
    try:
        regex = regress.Regex(_SURROGATE.sub("\ufffd", pattern), flags)
    except regress.RegressError:
        return None
    return lambda text: regex.find(_SURROGATE.sub("\ufffd", text)) is not None


def _rust(pattern: str) -> Matcher | None:
    try:
        return SchemaValidator(core_schema.str_schema(pattern=pattern)).isinstance_python
    except (SchemaError, UnicodeError):
        return None


def _serve() -> None:
    """Answer each line of standard input. The system ends this process if a match is too slow."""
    for line in sys.stdin:
        pattern, text, seconds = json.loads(line)
        began = time.process_time()
        signal.setitimer(signal.ITIMER_PROF, seconds)
        matcher = linear_matcher(pattern, text) or _compile(pattern)
        is_found = bool(matcher and matcher(text))
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps([is_found, time.process_time() - began]), flush=True)


if __name__ == "__main__":
    _serve()
