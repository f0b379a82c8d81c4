"""How the program ends. docs/cli.md lists the codes."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum

from perdure.core import errors
from perdure.core.text import visible
from perdure.observability.redaction import keep_secrets_of, redact


class Exit(IntEnum):
    OK = 0
    FAILED = 1
    USAGE = 2
    WAITING = 3
    REFUSED = 4
    NOT_FOUND = 5
    UNAVAILABLE = 6
    UNFINISHED = 7
    CTRL_C = 130
    PIPE_CLOSED = 141


# The first that fits decides.
_CODES = (
    (errors.ConfigurationError, Exit.USAGE),
    (errors.NotFound | errors.UnknownAgent, Exit.NOT_FOUND),
    (errors.InputRefused, Exit.REFUSED),
    (errors.ServerUnavailable | errors.StoreError, Exit.UNAVAILABLE),
)


def complain(error: errors.PerdureError) -> Exit:
    """Print an error, and return the code that it stands for."""
    print(f"error: {visible(redact(str(error)))}", file=sys.stderr)
    return next((code for kind, code in _CODES if isinstance(error, kind)), Exit.FAILED)


@contextmanager
def reporting_errors() -> Iterator[None]:
    """Exit without a traceback, unless the cause is a bug."""
    keep_secrets_of(os.environ)
    try:
        yield
    except errors.PerdureError as error:
        sys.exit(complain(error))
    except KeyboardInterrupt:
        sys.exit(Exit.CTRL_C)
    except BrokenPipeError:
        # Otherwise Python's last flush fails too, and says so.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        sys.exit(Exit.PIPE_CLOSED)
