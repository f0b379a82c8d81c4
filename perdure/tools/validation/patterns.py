"""Matching the patterns of JSON Schemas within a time limit.

JSON Schema says that a pattern is ECMA-262, but most authors of Python tools write theirs for `re`.
The `regex` library reads nearly all of both, and the few forms that it lacks are respelled here.
Unlike `re`, it releases the GIL while it matches, and it can be given a timeout.
"""

import re
import time
from functools import lru_cache, partial

import regex

from perdure.tools.validation.time_limit import Budget, with_budget

_FIRST_TIMEOUT = 0.005
# `regex` compiles `a{1000}` to a thousand copies of `a`, which take some 300 bytes each.
_MOST_COPIES = 100_000
_ESCAPE_OR_BRACE = re.compile(
    r"\\[ux]\{(?P<code>[0-9A-Fa-f]+)\} | \\k<(?P<group>\w+)> | \\c(?P<control>[A-Za-z])"
    r"| \\[pPN]\{[^}]*\} | \\. | (?P<brace>\{)(?!\d+\}|\d*,\d*\})",
    re.VERBOSE | re.DOTALL,
)
_TOKEN = re.compile(r"\\.|\[(?:\\.|[^]\\])*\]|\{(?P<least>\d+)(?:,\d*)?\}|.", re.DOTALL)
_ECMA_MEANINGS = {"$": r"\Z", "[^]": r"[\s\S]", "[]": "(?!)"}


def is_pattern(pattern: str) -> bool:
    return _compile(pattern) is not None


def matches(pattern: str, text: str) -> bool:
    """Whether `pattern` is found anywhere in `text`."""
    if (compiled := _compile(pattern)) is None:
        raise ValueError(f"{pattern!r} is not a regular expression")
    return with_budget(partial(_search, compiled, text))


def _search(compiled: regex.Pattern[str], text: str, budget: Budget) -> bool:
    """Search with a short timeout, and then again with ever longer ones.

    A timeout also counts the time in which this thread does not run, so on a busy machine a single
    one would refuse a valid input. Between searches, a check that was cancelled can end, too.
    """
    timeout = _FIRST_TIMEOUT
    while True:
        budget.checkpoint()
        began = time.thread_time()
        try:
            return bool(compiled.search(text, timeout=timeout, concurrent=not budget.is_on_loop))
        except TimeoutError:
            used = max(time.thread_time() - began, 1e-6)
            timeout *= min(2, max(budget.left / used, 1))


@lru_cache(maxsize=1024)
def _compile(pattern: str) -> regex.Pattern[str] | None:
    spelled = _ESCAPE_OR_BRACE.sub(_respell, pattern)
    if not _is_python(pattern):
        spelled = _TOKEN.sub(lambda token: _ECMA_MEANINGS.get(token[0], token[0]), spelled)
    try:
        return regex.compile(spelled, regex.V0) if _copies(spelled) <= _MOST_COPIES else None
    except (regex.error, ValueError, OverflowError):
        return None


def _is_python(pattern: str) -> bool:
    try:
        return bool(re.compile(pattern))
    except (re.error, OverflowError):
        return False


def _respell(found: re.Match[str]) -> str:
    if found["code"]:
        return rf"\U{int(found['code'], 16):08x}"
    if found["group"]:
        return f"(?P={found['group']})"
    if found["control"]:
        return rf"\x{ord(found['control']) % 32:02x}"
    # Left as it is, the brace in `/users/{id}` would ask `regex` for a fuzzy match.
    return r"\{" if found["brace"] else found[0]


def _copies(pattern: str) -> int:
    """About how many items the pattern has once its required repeats are written out."""
    groups, last = [0], 0
    for token in _TOKEN.finditer(pattern):
        if token[0] == "(":
            groups.append(0)
        elif token["least"] or token[0] == "+":
            added = last * int(token["least"] or 1)
            groups[-1] += added
            last += added
        else:
            last = groups.pop() if token[0] == ")" and len(groups) > 1 else 1
            groups[-1] += last
    return sum(groups)
