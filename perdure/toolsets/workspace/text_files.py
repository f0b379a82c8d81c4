"""Text files, line by line, in bounded memory.

Run as a program, this searches them for grep: only a process can be stopped in the middle of a
regular expression. It imports nothing heavy, so that it starts at once.
"""

import io
import json
import os
import re
import signal
import stat
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from enum import StrEnum
from pathlib import Path
from unicodedata import is_normalized, normalize

from perdure.extending import NotText, is_flawed, open_text

HEAD_BYTES = 8192
BAD_PATTERN = 3
"""The exit code of a search whose pattern does not compile."""
_SEARCHED_WIDTH = 1_000_000
_SHOWN_WIDTH = 400


class Gap(StrEnum):
    """Why a search may have missed a match in a file."""

    UNREAD = "Binary, UTF-32, unmarked UTF-16, unreadable, or with too long a line to search"
    UNDECODED = "Not UTF-8 text, so matches outside ASCII may be missed. Convert with iconv"


def open_regular(path: Path) -> io.BufferedReader:
    """Open a file whose path is already resolved. Opening a FIFO or a device could hang."""
    require_regular(path, path.lstat())
    return io.BufferedReader(io.FileIO(path, opener=_cautiously), HEAD_BYTES)


def _cautiously(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NONBLOCK | os.O_NOFOLLOW)


def require_regular(path: Path, status: os.stat_result) -> None:
    if stat.S_ISDIR(status.st_mode):
        raise OSError(f"{path} is a directory. Name a file; glob lists them.")
    if not stat.S_ISREG(status.st_mode):
        raise OSError(f"{path} is not a regular file, and these tools handle no other kind.")


@contextmanager
def expecting_text(path: Path) -> Iterator[None]:
    try:
        yield
    except NotText as cause:
        raise OSError(f"{path} {cause}. Inspect or convert it with a command.") from None


def lines_of(path: Path, width: int) -> Iterator[tuple[str, bool]]:
    """The first `width` characters of each line, and whether there were more."""
    with expecting_text(path), open_regular(path) as file, open_text(file) as text:
        while line := text.readline(width + 1):
            rest = line
            while rest and not rest.endswith("\n"):
                rest = text.readline(_SEARCHED_WIDTH)
            line = line.removesuffix("\n")
            yield line[:width], len(line) > width


def _search(pattern: re.Pattern[str], path: Path) -> Iterator[tuple[int | None, str]]:
    """Each matching line with its number, and each `Gap` with none."""
    is_intact = True
    try:
        for number, (line, cut) in enumerate(lines_of(path, _SEARCHED_WIDTH), 1):
            if is_intact and is_flawed(line):
                is_intact = False
                yield None, Gap.UNDECODED
            if match := pattern.search(line) or _search_composed(pattern, line):
                yield number, _excerpt(line, match.start())
            elif cut:
                yield None, Gap.UNREAD
    except OSError:
        yield None, Gap.UNREAD


def _search_composed(pattern: re.Pattern[str], line: str) -> re.Match[str] | None:
    """An accent may be stored apart from its letter, as macOS does. It looks the same."""
    return None if is_normalized("NFC", line) else pattern.search(normalize("NFC", line))


def _excerpt(line: str, at: int) -> str:
    start = max(0, min(at - _SHOWN_WIDTH // 4, len(line) - _SHOWN_WIDTH))
    end = start + _SHOWN_WIDTH
    return "…" * (start > 0) + line[start:end] + "…" * (end < len(line))


def _main() -> None:
    job = json.load(sys.stdin)
    signal.alarm(job["seconds"])  # ends this process even if the worker has died
    try:
        pattern = re.compile(job["pattern"], re.IGNORECASE if job["ignore_case"] else 0)
    except (re.error, OverflowError, RecursionError) as error:
        complaint = f"The pattern is not a Python regular expression: {error}."
        print(complaint, "Correct or escape it.", file=sys.stderr)
        sys.exit(BAD_PATTERN)
    for index, path in enumerate(job["paths"]):
        for number, text in _search(pattern, Path(path)):
            print(json.dumps([index, number, text]), flush=True)


if __name__ == "__main__":
    _main()
