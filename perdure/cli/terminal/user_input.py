"""Reading what the user gives, other than at a prompt."""

import asyncio
import getpass
import json
import re
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from datetime import datetime, timedelta
from decimal import Decimal
from functools import cache
from pathlib import Path

from perdure import settings
from perdure.core.base_record import Json
from perdure.core.errors import ConfigurationError
from perdure.core.records.session_details import SessionDetails, read_details
from perdure.plumbing.text_decoding import NotText, decode, is_flawed, open_text

_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days", "w": "weeks"}


def signature(by: str | None) -> str | None:
    """Who answers: the given name, or else the system's name for the user."""
    try:
        return by or getpass.getuser()
    except (KeyError, OSError):  # as in a container, under a user id with no name
        return None


def read_text(path: str) -> str:
    """The text of a file, or of stdin for `-`, with `\\n` for every line ending."""
    name = "stdin" if path == "-" else path
    try:
        text = decode(sys.stdin.buffer.read() if path == "-" else Path(path).read_bytes())
    except OSError as error:
        raise ConfigurationError(f"Cannot read {name} ({error.strerror}).") from None
    except NotText as cause:
        raise _not_text(name, cause) from None
    return re.sub(r"\r\n?", "\n", text)


async def read_message() -> str | None:
    """The next line of stdin that is not blank, or None at its end."""
    line: Future[str | None] = Future()
    line.set_running_or_notify_cancel()

    def read() -> None:
        try:
            line.set_result(next(filter(str.strip, _stdin_lines()), None))
        except ConfigurationError as error:
            line.set_exception(error)

    # A daemon, so that the program can exit while it waits.
    threading.Thread(target=read, daemon=True).start()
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


def json_object(text: str, option: str) -> Json:
    try:
        value = json.loads(text, parse_float=Decimal)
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


def moment(text: str | None, option: str) -> datetime | timedelta | None:
    if text is None:
        return None
    try:
        return duration(text, option) if text[-1:] in _UNITS else datetime.fromisoformat(text)
    except (ValueError, ConfigurationError):
        raise ConfigurationError(
            f"{option} is {text!r}. Give a date such as 2026-12-01, a time such as "
            "2026-12-01T09:00+01:00, or an age such as 7d."
        ) from None


def time(text: str, option: str) -> datetime:
    try:
        return datetime.fromisoformat(text)
    except ValueError:
        raise ConfigurationError(
            f"{option} is {text!r}. Give a time such as 2030-01-31T09:00 or 2030-01-31T09:00+01:00."
        ) from None


def labels(pairs: list[str] | None) -> dict[str, str]:
    found: dict[str, str] = {}
    for pair in pairs or ():
        name, equals, value = pair.partition("=")
        if not (name and equals):
            raise ConfigurationError(f"--label is {pair!r}. Give NAME=VALUE, such as tenant=acme.")
        if found.setdefault(name, value) != value:
            raise ConfigurationError(f"--label gives {name!r} two values. A session has only one.")
    return found


def session_details(
    owner: str | None, pairs: list[str] | None, title: str | None
) -> SessionDetails:
    return read_details(settings.limits(), owner, labels(pairs), title)
