"""The user's name, and the text that they give in a file or on stdin."""

import asyncio
import getpass
import re
import sys
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from perdure.core.errors import ConfigurationError
from perdure.plumbing.text_decoding import NotText, decode, is_flawed, open_text
from perdure.tools.running import ToolThread


def signature(by: str | None) -> str | None:
    """Who answers: the given name, or else the system's name for the user."""
    try:
        return by or getpass.getuser()
    except (KeyError, OSError):  # as in a container, under a user id with no name
        return None


def read_bytes(path: str) -> bytes:
    """A file, or stdin for `-`."""
    try:
        return sys.stdin.buffer.read() if path == "-" else Path(path).read_bytes()
    except OSError as error:
        name = "stdin" if path == "-" else path
        raise ConfigurationError(f"Cannot read {name} ({error.strerror}).") from None


def read_text(path: str) -> str:
    """The text of a file, or of stdin for `-`, with `\\n` for every line ending."""
    try:
        text = decode(read_bytes(path))
    except NotText as cause:
        raise _not_text("stdin" if path == "-" else path, cause) from None
    return re.sub(r"\r\n?", "\n", text)


async def read_message() -> str | None:
    """The next line of stdin that is not blank, or None at its end."""
    # On a daemon thread, so that the program can exit while it waits.
    line = ToolThread().submit(lambda: next(filter(str.strip, _stdin_lines()), None), last=True)
    return await asyncio.wrap_future(line)


@cache
def _stdin_lines() -> Iterator[str]:
    """One iterator for the process, since only the start of a stream tells its encoding."""
    try:
        # Not `sys.stdin`: Python aborts at exit if a waiting thread holds the lock of its buffer.
        with open(0, "rb", closefd=False) as stdin:
            for number, line in enumerate(open_text(stdin), 1):
                if is_flawed(line):
                    raise NotText(f"is not UTF-8 text at line {number}")
                yield line.removesuffix("\n")
    except NotText as cause:
        raise _not_text("stdin", cause) from None
    except OSError:  # stdin is closed
        return


def _not_text(name: str, cause: NotText) -> ConfigurationError:
    return ConfigurationError(f"Cannot read {name}, which {cause}. Save or convert it as UTF-8.")
