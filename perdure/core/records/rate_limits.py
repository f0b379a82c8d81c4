"""A limit that all workers share, and how its room is divided among them."""

from collections.abc import Iterable
from typing import NamedTuple

from perdure.core.errors import ConfigurationError
from perdure.core.text import clip


class RateLimit:
    """Give it as `rate_limit=` to models or tools. It holds across all workers of a store.

    Args:
        concurrent: How many calls may run at once.
        per_minute: How many may begin within any 60 seconds.
        name: Limits of the same name count together. By default it comes from the numbers, and
            from the name of the first model or tool that is given this limit.
    """

    def __init__(
        self,
        *,
        concurrent: int | None = None,
        per_minute: int | None = None,
        name: str | None = None,
    ) -> None:
        for setting, value in {"concurrent": concurrent, "per_minute": per_minute}.items():
            if not (value is None or (type(value) is int and value > 0)):
                raise ConfigurationError(
                    f"RateLimit: {setting} is {value!r}. Give a whole number, 1 or more."
                )
        if concurrent is None and per_minute is None:
            raise ConfigurationError("RateLimit limits nothing. Give concurrent or per_minute.")
        if not (name is None or (isinstance(name, str) and name.isprintable() and name)):
            raise ConfigurationError(f"RateLimit: name is {name!r}. Give printable text.")
        self.concurrent, self.per_minute = concurrent, per_minute
        self.name = clip(name or "", 300)

    def __repr__(self) -> str:
        return f"RateLimit(concurrent={self.concurrent}, per_minute={self.per_minute})"


def adopt(limit: object, holder: str) -> RateLimit | None:
    """Check a model's or a tool's `rate_limit`, and name it as every other worker will."""
    if not isinstance(limit, RateLimit | None):
        raise ConfigurationError(f"{holder}: rate_limit is {limit!r}. Give a RateLimit, or None.")
    if limit and not limit.name:
        limit.name = f"{clip(holder, 200)!a}: {limit!r}"
    return limit


class Request(NamedTuple):
    """One worker's calls that wait for a limit."""

    since: float
    """When the oldest began to."""
    worker_id: str
    wanted: int


def share_of(own: Request, others: Iterable[Request], room: int) -> int:
    """How many permits a worker may take, once those that have waited longer have had theirs."""
    ahead = sum(other.wanted for other in others if other < own)
    return max(min(own.wanted, room - ahead), 0)
