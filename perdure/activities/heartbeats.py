"""A heartbeat shows that the worker lives, and its answer is how a cancellation arrives."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager

from temporalio import activity

from perdure.activities.runtime import Runtime


@contextmanager
def heartbeats(rt: Runtime, reply_id: str) -> Iterator[None]:
    """Beat often, unless a streaming reply keeps hearing from the store that it may go on."""
    loop, interval, heard = asyncio.get_running_loop(), rt.heartbeat_interval, rt.courier.heard
    last_beat = time.monotonic()
    timer: asyncio.TimerHandle

    def tick() -> None:
        nonlocal timer, last_beat
        now = time.monotonic()
        has_just_heard = now - heard.setdefault(reply_id, 0) < interval / 2
        if not has_just_heard or now - last_beat > rt.heartbeat_timeout / 4:
            activity.heartbeat()
            last_beat = now
        timer = loop.call_later(interval, tick)

    timer = loop.call_later(interval, tick)
    try:
        yield
    finally:
        timer.cancel()
        heard.pop(reply_id, None)
