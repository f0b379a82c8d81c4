"""An event loop on a thread of its own, on which pydantic-ai and the SDKs do their work.

They convert and validate every message of a request without pausing, which takes seconds for a
long history. On the worker's loop, that would hold up its heartbeats and all its other steps.
"""

import asyncio
import math
import os
import threading
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from typing import TypeVar

import anyio.to_thread

T = TypeVar("T")
_starting = threading.Lock()
# A forked process has no thread for its parent's loop.
_by_process: dict[int, asyncio.AbstractEventLoop] = {}


def side_loop() -> asyncio.AbstractEventLoop:
    with _starting:
        if os.getpid() not in _by_process:
            loop = _by_process[os.getpid()] = asyncio.new_event_loop()
            run = loop.run_until_complete
            threading.Thread(target=run, args=(_serve(),), name="pydantic-ai", daemon=True).start()
        return _by_process[os.getpid()]


async def _serve() -> None:
    # Each call of Bedrock holds a thread while it waits, and by default the 41st would queue.
    anyio.to_thread.current_default_thread_limiter().total_tokens = math.inf
    await asyncio.Event().wait()


async def relayed(
    source: AsyncGenerator[T, None], loop: asyncio.AbstractEventLoop, timeout: float | None
) -> AsyncGenerator[T, None]:
    """The items of `source`, which runs on `loop`. Each must come within `timeout` seconds."""
    home, items = asyncio.get_running_loop(), asyncio.Queue[list[T]]()

    def send(item: list[T]) -> None:
        with suppress(RuntimeError):  # The reader has left, and its loop is closed.
            home.call_soon_threadsafe(items.put_nowait, item)

    async def pump() -> None:
        async with aclosing(source):
            async for item in source:
                send([item])
                await asyncio.sleep(0)  # A source that never waits could not be cancelled.

    pumping = asyncio.run_coroutine_threadsafe(pump(), loop)
    pumping.add_done_callback(lambda _: send([]))
    try:
        while True:
            async with asyncio.timeout(timeout):
                item = await items.get()
            if not item:
                break
            yield item[0]
        pumping.result()
    finally:
        pumping.cancel()
