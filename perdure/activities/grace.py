"""A stopping worker's local activities, which the SDK neither holds back nor ever cancels."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

from temporalio import activity

from perdure.contracts import WORK, Activity


class WorkerStopping(Exception):
    """This step is for another worker."""


@contextmanager
def within_grace(name: Activity, grace: float) -> Iterator[None]:
    """Once the worker stops, begin no model or tool call, and give a running one `grace`."""
    if name not in WORK:
        yield
        return
    if activity.is_worker_shutdown():
        raise WorkerStopping
    running = asyncio.current_task()
    assert running is not None

    async def cancel_when_over() -> None:
        await activity.wait_for_worker_shutdown()
        await asyncio.sleep(grace)
        running.cancel()

    watcher = asyncio.create_task(cancel_when_over())
    try:
        yield
    finally:
        watcher.cancel()
