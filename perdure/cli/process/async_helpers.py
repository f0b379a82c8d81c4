"""Waiting for whichever comes first."""

import asyncio
import signal
from collections.abc import Awaitable, Iterator
from contextlib import contextmanager
from typing import TypeVar

T = TypeVar("T")


async def first(*jobs: Awaitable[T]) -> T:
    """The outcome of the job that ends first, once the others are cancelled and have ended."""
    tasks = [asyncio.ensure_future(job) for job in jobs]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return min(done, key=tasks.index).result()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


@contextmanager
def catching(*signals: signal.Signals) -> Iterator[asyncio.Event]:
    """An event that the first of these signals sets. A second one has its usual effect."""
    loop, caught = asyncio.get_running_loop(), asyncio.Event()

    def restore() -> None:
        for number, handler in usual.items():
            signal.signal(number, handler)

    def catch(*_: object) -> None:
        restore()
        loop.call_soon_threadsafe(caught.set)

    usual = {number: signal.getsignal(number) for number in signals}
    for number in signals:
        signal.signal(number, catch)
    try:
        yield caught
    finally:
        restore()
