"""`python -m tests.crashes.dying_rewind SESSION BEFORE` is killed at the last step of a rewind."""

import asyncio
import os
import signal
import sys

from perdure import Client
from perdure.store.sessions import sessions


async def rewind(session, before):
    async with await Client.connect() as client:
        await client.rewind(session, before=before)


if __name__ == "__main__":
    sessions.touch = lambda *_, **__: os.kill(os.getpid(), signal.SIGKILL)
    asyncio.run(rewind(*sys.argv[1:]))
