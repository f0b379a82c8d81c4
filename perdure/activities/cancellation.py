"""Telling a cancellation from a `CancelledError` that nobody asked for, and outlasting one."""

import asyncio
from collections.abc import Awaitable, Iterator
from contextlib import contextmanager
from typing import TypeVar

T = TypeVar("T")
_CANCEL_GRACE = 2.0


class StrayCancellation(Exception):
    """A user's code raised `CancelledError` by itself."""


@contextmanager
def stray_cancellation_fails() -> Iterator[None]:
    """Code that awaits a task which something else has cancelled raises `CancelledError` too.

    Taken for a cancellation, that would have the step retried for ever. So it becomes an ordinary
    failure, unless this task has really been cancelled.
    """
    try:
        yield
    except asyncio.CancelledError as error:
        if (task := asyncio.current_task()) and task.cancelling():
            raise
        raise StrayCancellation(
            "CancelledError was raised, though this step was not cancelled. Its code may have "
            "awaited a task that something else had cancelled."
        ) from error


async def uninterrupted(work: Awaitable[T]) -> T:
    """Give work that must not be lost a little longer, if its step is cancelled meanwhile."""
    task = asyncio.ensure_future(work)
    try:
        return await asyncio.shield(task)
    except asyncio.CancelledError:
        await asyncio.wait([task], timeout=_CANCEL_GRACE)
        if task.cancel():
            raise
        return task.result()
