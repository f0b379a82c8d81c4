"""Catching Ctrl-C and other signals."""

import asyncio
import signal
from collections.abc import Iterator
from contextlib import contextmanager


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
