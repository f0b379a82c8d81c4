"""Counting the processes of a group that still run.

A signal cannot tell, because it also finds those that have exited and that nobody has reaped,
as happens in a container whose first process is the worker.
"""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from perdure.toolsets.workspace.child_environment import child_environment


def count_running(group: int) -> int:
    states = _states_from_proc(group) if sys.platform == "linux" else _states_from_ps(group)
    return sum(not state.startswith((b"Z", b"X")) for state in states)


def _states_from_proc(group: int) -> Iterator[bytes]:
    for folder in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):  # the process has gone meanwhile
            if os.getpgid(int(folder.name)) == group:
                # The state follows the program's name, which is in brackets and may hold any.
                yield (folder / "stat").read_bytes().rpartition(b") ")[2]


def _states_from_ps(group: int) -> Iterator[bytes]:
    command = ["/bin/ps", "-A", "-o", "pgid=", "-o", "stat="]
    listing = subprocess.run(command, capture_output=True, env=child_environment(), check=False)
    rows = map(bytes.split, listing.stdout.splitlines())
    return (state for found, state in rows if int(found) == group)
