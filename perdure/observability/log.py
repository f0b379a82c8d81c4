"""Structured logging that configures nothing: it joins whatever the application has set up."""

import logging
from typing import Any

import structlog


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
    return structlog.get_logger("perdure") if structlog.is_configured() else _STDLIB
