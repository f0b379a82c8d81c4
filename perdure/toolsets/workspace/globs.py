"""Path patterns with `*`, `?`, `[a-z]`, `{a,b}` and `**`, matched without backtracking."""

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import PurePosixPath

from perdure import InputRefused

_CHOICE = re.compile(r"(?<!\[)\{([^{},]*+,[^{}]*+)\}")
_MAGIC = re.compile(r"[*?\[{]")
_MOST_CHOICES = 256


class Glob:
    """Matches a path, given as its parts, if any of the patterns does."""

    def __init__(self, *patterns: str) -> None:
        self._patterns = [PurePosixPath(one).parts for text in patterns for one in expand(text)]

    def matches(self, parts: Sequence[str]) -> bool:
        return any(len(pattern) in _reach(pattern, parts) for pattern in self._patterns)

    def may_match_under(self, parts: Sequence[str]) -> bool:
        return any(_reach(pattern, parts) - {len(pattern)} for pattern in self._patterns)

    def names(self, part: str) -> bool:
        return any(part in pattern for pattern in self._patterns)


def escape(path: object) -> str:
    return _MAGIC.sub(r"[\g<0>]", str(path))


def is_literal(part: str) -> bool:
    return not _MAGIC.search(part)


def expand(pattern: str) -> list[str]:
    """One pattern for each way of choosing among the `{a,b}`."""
    done: list[str] = []
    pending = [pattern]
    while pending:
        text = pending.pop()
        if choice := _CHOICE.search(text):
            head, tail = text[: choice.start()], text[choice.end() :]
            pending += [head + option + tail for option in choice[1].split(",")]
        else:
            done.append(text)
        if len(done) + len(pending) > _MOST_CHOICES:
            raise InputRefused(f"The pattern has over {_MOST_CHOICES} alternatives. Use fewer.")
    return done


def _reach(pattern: Sequence[str], parts: Sequence[str]) -> set[int]:
    """Every position in `pattern` at which a match can stand once it has consumed `parts`."""
    positions = _skip_stars(pattern, {0})
    for part in parts:
        live = [at for at in positions if at < len(pattern) and fnmatchcase(part, pattern[at])]
        positions = _skip_stars(pattern, {at if pattern[at] == "**" else at + 1 for at in live})
    return positions


def _skip_stars(pattern: Sequence[str], positions: set[int]) -> set[int]:
    for at, part in enumerate(pattern):
        if part == "**" and at in positions:
            positions.add(at + 1)
    return positions
