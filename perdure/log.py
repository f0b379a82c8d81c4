"""Structured logging that configures nothing: it joins whatever the application has set up."""

import logging
from typing import Any

import structlog

_STDLIB = structlog.wrap_logger(
    logging.getLogger("perdure"),
    wrapper_class=structlog.stdlib.BoundLogger,
    processors=[
        structlog.stdlib.filter_by_level,
        structlog.contextvars.merge_contextvars,
        structlog.stdlib.render_to_log_kwargs,
    ],
).bind()


def log() -> Any:
    """The application's structlog if it has one; otherwise `logging`, with fields as extras."""
    return structlog.get_logger("perdure") if structlog.is_configured() else _STDLIB
