"""Waiting for something only as long as there is a reason to."""

import asyncio
from collections.abc import Coroutine
from typing import Any

from starlette.types import Receive


async def first_of(*work: Coroutine[Any, Any, object]) -> None:
    """Run coroutines until one of them ends, and raise what it raised."""
    tasks = [asyncio.create_task(one) for one in work]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    next(task for task in tasks if task in done).result()


async def hang_up(receive: Receive) -> None:
    """Ends when the caller has gone. A server does not cancel a request for that."""
    while (await receive())["type"] != "http.disconnect":
        pass
