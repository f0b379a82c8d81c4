"""Lists the environment variables, by noting which of them Perdure looks up as it runs."""

import os
import sys
from contextlib import contextmanager
from unittest import mock

# The standard library's functions that only pass a lookup on.
_LOOKUPS = ("get", "getenv", "__contains__")


@contextmanager
def watching():
    """Yields the set of names, which grows until the block ends."""
    names, look_up = set(), type(os.environ).__getitem__

    def noting(environ, name):
        caller = sys._getframe(1)
        while caller.f_code.co_name in _LOOKUPS:
            caller = caller.f_back
        if caller.f_globals["__name__"].partition(".")[0] == "perdure":
            names.add(name)
        return look_up(environ, name)

    with mock.patch.object(type(os.environ), "__getitem__", noting):
        yield names
