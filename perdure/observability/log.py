"""Structured logging that configures nothing: it joins whatever the application has set up."""

import logging
import os
import re
from functools import partial
from typing import Any

import structlog
from structlog.contextvars import get_contextvars

_CAUSES = {"error", "why", "cause", "reason", "refusal", "traceback"}
_WITHHELD = "[not logged, since PERDURE_KEYS is set]"
_TYPE_OR_FRAME = re.compile(r'^(?:[\w.]+(?:Error|Exception)\b|[ |]+File ".*", line \d+.*)', re.M)


def _render(logger: Any, level: str, fields: Any) -> Any:
    """Fields go in the message too, since a plain formatter would not show extras."""
    event = fields.pop("event")
    message = " ".join([event, *(f"{key}={value!r}" for key, value in fields.items())])
    return (message,), {"extra": fields}


_STDLIB = structlog.wrap_logger(
    logging.getLogger("perdure"),
    wrapper_class=structlog.stdlib.BoundLogger,
    processors=[
        structlog.stdlib.filter_by_level,
        structlog.contextvars.merge_contextvars,
        _render,
    ],
).bind()


def log() -> Any:
    """The application's structlog if it has one; otherwise `logging`, with fields as extras."""
    logger = structlog.get_logger("perdure") if structlog.is_configured() else _STDLIB
    return _WithoutContent(logger) if _is_encrypting() else logger


def loggable(text: str) -> str:
    """An error's text as a log message. With keys it is withheld, since it may quote content."""
    return f"A step failed. Its cause is {_WITHHELD}." if _is_encrypting() else text


def _is_encrypting() -> bool:
    return bool(os.environ.get("PERDURE_KEYS"))


class _WithoutContent:
    """An error may quote anything. With keys, a log has only its type and where it was raised."""

    def __init__(self, logger: Any) -> None:
        self._logger = logger

    def __getattr__(self, name: str) -> Any:
        return partial(self._call, name)

    def _call(self, name: str, /, *given: Any, **fields: Any) -> Any:
        causes = fields.keys() & _CAUSES
        if causes and not ("session" in fields or "session" in get_contextvars()):
            causes &= {"traceback"}
        for key in causes:
            kept = _TYPE_OR_FRAME.findall(str(fields[key]))
            fields[key] = (
                "\n".join(kept) if key == "traceback" else " ".join([*kept[:1], _WITHHELD])
            )
        result = getattr(self._logger, name)(*given, **fields)
        return _WithoutContent(result) if name == "bind" else result
