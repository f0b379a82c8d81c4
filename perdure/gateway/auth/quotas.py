"""How much one caller may ask of one gateway. The counts are in memory, and are not shared."""

import math
from collections import Counter, OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager

from perdure.core.records.limits import Limits
from perdure.gateway.auth.principal import Principal
from perdure.gateway.http.problems import HttpError

_MINUTE = 60.0


class Quotas:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._streams: Counter[Principal] = Counter()
        self._buckets: OrderedDict[Principal, tuple[float, float]] = OrderedDict()
        """How many requests each caller had left, and when. The longest silent comes first."""

    def count_request(self, caller: Principal, now: float) -> None:
        """A token bucket, which holds a minute's requests and fills at an even pace."""
        most = self._limits.requests_per_minute
        while self._buckets and next(iter(self._buckets.values()))[1] < now - _MINUTE:
            self._buckets.popitem(last=False)  # that bucket is full again
        left, then = self._buckets.pop(caller, (most, now))
        left = min(most, left + (now - then) * most / _MINUTE)
        self._buckets[caller] = (left - 1 if left >= 1 else left, now)
        if left < 1:
            wait = (1 - left) * _MINUTE / most
            raise self._too_many("requests_per_minute", "This request", wait)

    def check_room_for_stream(self, caller: Principal) -> None:
        if self._streams[caller] >= self._limits.open_streams:
            raise self._too_many("open_streams", "One more stream", wait=1)

    @contextmanager
    def stream(self, caller: Principal) -> Iterator[None]:
        self.check_room_for_stream(caller)
        self._streams[caller] += 1
        try:
            yield
        finally:
            self._streams[caller] -= 1
            if not self._streams[caller]:
                del self._streams[caller]

    def _too_many(self, limit: str, what: str, wait: float) -> HttpError:
        detail = str(self._limits.exceeded(limit, what))
        return HttpError(429, "too_many_requests", detail, {"Retry-After": str(math.ceil(wait))})
