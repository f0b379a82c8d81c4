"""Keeping a check within `Limits.validation_seconds`, and off the event loop unless it is quick.

The size of an input says little about the cost of checking it: sixty characters can keep a pattern
busy for years, and so can a hundred nested objects under a union. So a check starts on the loop,
where nearly all finish at once, and one that does not is started again on a thread. A thread cannot
be stopped from outside, so the code that checks calls `checkpoint` as it goes.

The time that counts is processor time, so that a busy machine does not make a valid input invalid.
"""

import asyncio
import math
import time
from collections.abc import Callable
from contextlib import nullcontext, suppress
from contextvars import ContextVar
from typing import TypeVar
from weakref import WeakValueDictionary

from perdure.core.records.limits import Limits
from perdure.tools.running import ToolThread

T = TypeVar("T")
_SECONDS_ON_THE_LOOP = 0.01
# Parsing has no checkpoints, so more text than this is not even tried on the loop.
_CHARACTERS_ON_THE_LOOP = 50_000
# Python lets a thread keep the GIL for 5 ms. The loop would wait that long after each system call.
_SECONDS_BETWEEN_PAUSES = 0.0005


class OutOfTime(BaseException):
    """Not an `Exception`, which a validator on the way out would take for a value that is wrong."""


class Budget:
    """The processor time that one check may still use. Only the check's own thread reads it."""

    def __init__(self, seconds: float, *, is_on_loop: bool = False) -> None:
        self.is_on_loop = is_on_loop
        self._seconds = seconds
        self._began = self._next_look = 0.0

    def run(self, work: Callable[[], T]) -> T:
        self._began = time.thread_time()
        self._next_look = time.monotonic() + _SECONDS_BETWEEN_PAUSES
        token = _budget.set(self)
        try:
            return work()
        finally:
            _budget.reset(token)

    @property
    def left(self) -> float:
        return self._seconds - (time.thread_time() - self._began)

    def cancel(self) -> None:
        self._seconds = -math.inf

    def checkpoint(self) -> None:
        if time.monotonic() < self._next_look:
            return
        if self.left <= 0:
            raise OutOfTime
        if not self.is_on_loop:
            time.sleep(1e-6)
        self._next_look = time.monotonic() + _SECONDS_BETWEEN_PAUSES


_budget: ContextVar[Budget | None] = ContextVar("budget", default=None)
_locks: WeakValueDictionary[tuple[object, str], asyncio.Lock] = WeakValueDictionary()


def checkpoint() -> None:
    """Raise `OutOfTime` if the check that is under way has none left."""
    if budget := _budget.get():
        budget.checkpoint()


def passing_checkpoint(value: T) -> T:
    checkpoint()
    return value


def with_budget(work: Callable[[Budget], T]) -> T:
    """Give `work` the budget of the check that is under way, or else one of the default size."""
    if budget := _budget.get():
        return work(budget)
    limits = Limits()
    own = Budget(limits.validation_seconds)
    try:
        return own.run(lambda: work(own))
    except OutOfTime:
        raise _exceeded(limits) from None


async def run_check(
    check: Callable[[], T], limits: Limits | None, *, size: int = 0, reply_id: str = ""
) -> T:
    """Run `check`, which must be safe to abandon and to start again.

    Args:
        limits: None for work on a value that has passed a check, and so is known to end.
        size: The length of the text that it parses.
        reply_id: The slow checks of one reply take turns, so its 500 calls take one thread.

    Raises:
        LimitExceeded: If it takes too long.
    """
    if size <= _CHARACTERS_ON_THE_LOOP:
        with suppress(OutOfTime):
            return Budget(_SECONDS_ON_THE_LOOP, is_on_loop=True).run(check)
    budget = Budget(limits.validation_seconds if limits else math.inf)

    def work() -> T:
        # The traceback of `OutOfTime` holds all that the check has built, which is freed here.
        with suppress(OutOfTime):
            return budget.run(check)
        raise _exceeded(limits or Limits())

    key = (asyncio.get_running_loop(), reply_id)
    try:
        async with _locks.setdefault(key, asyncio.Lock()) if reply_id else nullcontext():
            # A thread of its own, since slow checks would fill a pool that other replies need.
            return await asyncio.wrap_future(ToolThread().submit(work, last=True))
    finally:
        budget.cancel()


def _exceeded(limits: Limits) -> Exception:
    return limits.exceeded("validation_seconds", "The time to check the value against its schema")
