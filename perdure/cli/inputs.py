"""Reading what the user gives, other than at a prompt."""

import asyncio
import getpass
import json
import re
import sys
import threading
from concurrent.futures import Future
from datetime import timedelta
from pathlib import Path

from perdure.core.errors import ConfigurationError
from perdure.core.record import Json

_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days", "w": "weeks"}


def signature(by: str | None) -> str | None:
    """Who answers: the given name, or else the system's name for the user."""
    try:
        return by or getpass.getuser()
    except (KeyError, OSError):  # as in a container, under a user id with no name
        return None


def read_text(path: str) -> str:
    """The text of a file, or of stdin for `-`."""
    name = "stdin" if path == "-" else path
    try:
        return (sys.stdin.buffer.read() if path == "-" else Path(path).read_bytes()).decode()
    except OSError as error:
        raise ConfigurationError(f"Cannot read {name} ({error.strerror}).") from None
    except UnicodeDecodeError:
        raise ConfigurationError(f"Cannot read {name}, which is not UTF-8 text.") from None


async def read_line() -> str | None:
    """The next line of stdin, or None at its end."""
    line: Future[bytes] = Future()
    line.set_running_or_notify_cancel()

    # A daemon that holds no buffer's lock, so that the program can exit while it waits.
    def read() -> None:
        try:
            with open(0, "rb", buffering=0, closefd=False) as stdin:
                line.set_result(stdin.readline())
        except OSError:
            line.set_result(b"")

    threading.Thread(target=read, daemon=True).start()
    data = await asyncio.wrap_future(line)
    return data.decode(errors="replace").rstrip("\r\n") if data else None


def json_object(text: str, option: str) -> Json:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ConfigurationError(f"{option} is not JSON ({error}).") from None
    if not isinstance(value, dict):
        raise ConfigurationError(f'{option} must be an object, such as {{"order": "42"}}.')
    return value


def duration(text: str, option: str) -> timedelta:
    if not (parts := re.fullmatch(r"([0-9]{1,8}(?:\.[0-9]+)?)([smhdw])", text)):
        raise ConfigurationError(
            f"{option} is {text!r}. Give a number and one of s, m, h, d and w, such as 30d."
        )
    return timedelta(**{_UNITS[parts[2]]: float(parts[1])})
