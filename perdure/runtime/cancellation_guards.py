"""Keeping users' code from ending more than its own step, and a commit from being cut short."""

import asyncio
from collections.abc import Awaitable, Iterator
from contextlib import contextmanager
from typing import TypeVar

T = TypeVar("T")
_CANCEL_GRACE = 2.0


class StrayException(Exception):
    """Stands for an exception of a user's code that `except Exception` would not catch."""


@contextmanager
def as_ordinary_failures() -> Iterator[None]:
    """Make `SystemExit`, and a `CancelledError` that nobody asked for, fail like any exception.

    The first would end the worker. The second, which comes from awaiting a task that something else
    has cancelled, would be taken for this step's cancellation, and have it retried for ever.
    """
    try:
        yield
    except SystemExit as error:
        raise StrayException(
            f"{error!r} was raised. Raise an ordinary exception instead."
        ) from error
    except asyncio.CancelledError as error:
        if (task := asyncio.current_task()) and task.cancelling():
            raise
        raise StrayException(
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
