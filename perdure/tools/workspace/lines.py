"""Text files, line by line, in bounded memory.

Run as a program, this searches them for grep: only a process can be stopped in the middle of a
regular expression. It imports the standard library alone, so that it starts at once.
"""

import codecs
import io
import json
import os
import re
import signal
import stat
import sys
from collections.abc import Iterator
from pathlib import Path

HEAD_BYTES = 8192
_SEARCHED_WIDTH = 1_000_000
_SHOWN_WIDTH = 400
_MARKS = {codecs.BOM_UTF16_LE: "utf-16-le", codecs.BOM_UTF16_BE: "utf-16-be"}


def open_regular(path: Path) -> io.BufferedReader:
    """Open a file whose path is already resolved. Opening a FIFO or a device could hang."""
    require_regular(path, path.lstat())
    return open(path, "rb", opener=_cautiously)


def _cautiously(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NONBLOCK | os.O_NOFOLLOW)


def require_regular(path: Path, status: os.stat_result) -> None:
    if stat.S_ISDIR(status.st_mode):
        raise OSError(f"{path} is a directory. Name a file; glob lists them.")
    if not stat.S_ISREG(status.st_mode):
        raise OSError(f"{path} is not a regular file, and these tools handle no other kind.")


def encoding_of(path: Path, head: bytes) -> str:
    """UTF-8, unless a byte order mark says UTF-16. Either way the mark decodes to U+FEFF."""
    encoding = _MARKS.get(head[:2], "utf-8")
    if "\0" in head.decode(encoding, "replace"):
        raise OSError(f"{path} is binary, or not UTF-8. Inspect or convert it with a command.")
    return encoding


def lines_of(path: Path, width: int) -> Iterator[tuple[str, bool]]:
    """The first `width` characters of each line, and whether there were more."""
    with open_regular(path) as file:
        encoding = encoding_of(path, file.read(HEAD_BYTES))
        file.seek(0)
        with io.TextIOWrapper(file, encoding, "replace") as text:
            if text.read(1) != "\ufeff":
                text.seek(0)
            while line := text.readline(width + 1):
                rest = line
                while rest and not rest.endswith("\n"):
                    rest = text.readline(_SEARCHED_WIDTH)
                line = line.removesuffix("\n")
                yield line[:width], len(line) > width


def _search(pattern: re.Pattern[str], path: Path) -> Iterator[tuple[int, str | None]]:
    """Numbered matching lines. None stands for text that could not be searched."""
    try:
        for number, (line, cut) in enumerate(lines_of(path, _SEARCHED_WIDTH), 1):
            if match := pattern.search(line):
                yield number, _excerpt(line, match.start())
            elif cut:
                yield number, None
    except OSError:
        yield 0, None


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
        sys.exit(f"The pattern is not a Python regular expression: {error}. Correct or escape it.")
    for index, path in enumerate(job["paths"]):
        for number, text in _search(pattern, Path(path)):
            print(json.dumps([index, number, text]), flush=True)


if __name__ == "__main__":
    _main()
