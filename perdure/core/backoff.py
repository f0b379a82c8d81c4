"""Delays that double from try to try, up to a bound."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count

_MOST_JITTER = 60.0


@dataclass(frozen=True)
class Backoff:
    """Iterating gives the delay after the first failure, the second, and so on. All are seconds."""

    first: float
    longest: float

    def after(self, earlier_failures: int) -> float:
        return float(min(self.first * 2 ** min(earlier_failures, 40), self.longest))

    def __iter__(self) -> Iterator[float]:
        return map(self.after, count())


def with_jitter(delay: float, chance: float) -> float:
    """Spread the retries of things that failed together. `chance` is between 0 and 1.

    The delay only grows, since it may be the least that the other side has asked for.
    """
    return delay + chance * min(delay / 2, _MOST_JITTER)
