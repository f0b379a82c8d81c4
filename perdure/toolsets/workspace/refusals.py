"""Telling the runtime that a call on files failed in an ordinary way, and did nothing."""

from collections.abc import Iterator
from contextlib import contextmanager

from perdure import InputRefused, ToolError


@contextmanager
def as_refusals() -> Iterator[None]:
    try:
        yield
    except (TimeoutError, ConnectionError):  # a network file system may have made the change
        raise
    except OSError as error:
        place = f": {error.filename}" if error.filename else ""
        raise ToolError(f"{error.strerror}{place}." if error.strerror else str(error)) from None
    except InputRefused as refusal:
        raise ToolError(str(refusal)) from None
