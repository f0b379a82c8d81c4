"""Running a test's body in a process with a cap on memory and time.

Without its limit, such a test would take all of the machine's memory, or hold the GIL for good.
"""

import asyncio
import inspect
import resource
import runpy
import sys
from pathlib import Path

from tests.support.forking import run_forked

_DATA_BYTES, _SECONDS = 1024**3, 150


def run_capped(body, *arguments):
    """Call a module-level function, sync or async, with strings. It fails by raising."""
    command = ["-m", "tests.support.capped", inspect.getfile(body), body.__name__]
    root = Path(__file__).parents[2]
    done = run_forked([*command, *map(str, arguments)], cwd=root, timeout=_SECONDS)
    assert done.returncode == 0, done.stderr[-4000:]


if __name__ == "__main__":
    if sys.platform == "linux":  # macOS does not enforce it
        resource.setrlimit(resource.RLIMIT_DATA, (_DATA_BYTES, _DATA_BYTES))
    file, name, *arguments = sys.argv[1:]
    if inspect.iscoroutine(result := runpy.run_path(file)[name](*arguments)):
        asyncio.run(result)
