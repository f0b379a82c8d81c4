"""Which workers poll a task queue. Unlike the leases, this includes those of another store."""

import os
import socket
import sys

from temporalio.client import Client

from perdure.temporal.pollers import pollers

# An idle worker polls anew every minute, but Temporal lists it for five after its last poll.
_SILENT_SECONDS = 75


async def live_workers(temporal: Client, queue: str) -> list[str]:
    """Their identities, which by default are `PID@HOST`."""
    return [one for one in await pollers(temporal, queue, _SILENT_SECONDS) if not _has_exited(one)]


def _has_exited(identity: str) -> bool:
    """Only a process of this machine can be known to have."""
    pid, _, host = identity.partition("@")
    if sys.platform == "win32" or host != socket.gethostname() or not pid.isdecimal():
        return False
    try:
        os.kill(int(pid), 0)  # sends nothing
    except (OSError, OverflowError) as error:
        return not isinstance(error, PermissionError)
    return int(pid) == os.getpid()  # in a container, an earlier process may have had our id
