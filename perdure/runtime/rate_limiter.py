"""Waiting for a rate limit. One task per limit speaks to the store for all of a worker's calls."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from dataclasses import dataclass
from itertools import islice

from temporalio import activity

from perdure.core.base_record import new_id
from perdure.core.records.rate_limits import RateLimit
from perdure.observability.log import log
from perdure.plumbing.background import cancel_all, first_of
from perdure.runtime.load import USUAL_SLOTS
from perdure.runtime.step import WorkerStopping
from perdure.store import Store
from perdure.store.changes import ChangeSignal
from perdure.store.workers import permits
from perdure.store.workers.permits import PermitExchange

_POLL, _LONGEST_POLL, _RECLAIM_INTERVAL = 0.015, 0.5, 0.25
_MOST_ASKED = 200
_BRIEF_WAIT, _LONG_WAIT, _LONGEST_OUTLASTING = 1.0, 90.0, 60.0
Idling = Callable[[], AbstractAsyncContextManager[None]]


class NoRoomToWait(Exception):
    """This step is to wait in Temporal, where it holds none of a worker's places."""


@dataclass
class Permit:
    outlasting: asyncio.Task[None] | None = None
    """A tool that could not be stopped. It keeps the permit until it ends, within a bound."""


class RateLimiter:
    """Calls that wait may take half of `max_concurrent`, so that the rest of the work goes on."""

    def __init__(self, store: Store, worker_id: str, max_concurrent: int | None) -> None:
        self._store, self._worker_id = store, worker_id
        self._queues: dict[tuple[str, int | None, int | None], _Queue] = {}
        self._places_to_wait = asyncio.Semaphore((max_concurrent or USUAL_SLOTS) // 2)
        self._late_releases: set[asyncio.Task[None]] = set()

    @asynccontextmanager
    async def permit(self, limit: RateLimit | None, idling: Idling) -> AsyncIterator[Permit]:
        """Hold a permit for the block. `idling` is entered while the wait is more than brief."""
        permit = Permit()
        if limit is None:
            yield permit
            return
        granted = self._queue_for(limit).join(id := new_id())
        try:
            await asyncio.wait([granted], timeout=_BRIEF_WAIT)
            if not granted.done():
                if self._places_to_wait.locked():
                    raise NoRoomToWait
                async with self._places_to_wait, idling():
                    await first_of(_until_stopping(limit), asyncio.shield(granted))
            granted.result()
            yield permit
        finally:
            if permit.outlasting:
                late = asyncio.create_task(self._release_after(permit.outlasting, limit, id))
                self._late_releases.add(late)
                late.add_done_callback(self._late_releases.discard)
            else:
                self._queue_for(limit).leave(id)

    async def _release_after(self, tool: asyncio.Task[None], limit: RateLimit, id: str) -> None:
        await asyncio.wait([tool], timeout=_LONGEST_OUTLASTING)
        self._queue_for(limit).leave(id)

    async def close(self) -> None:
        """What a worker holds when it has left comes back as a dead one's does."""
        await cancel_all([*self._late_releases, *(one.task for one in self._queues.values())])

    def _queue_for(self, limit: RateLimit) -> "_Queue":
        if (key := (limit.name, limit.concurrent, limit.per_minute)) not in self._queues:
            self._queues[key] = _Queue(
                self._store, self._worker_id, limit, lambda: self._queues.pop(key)
            )
        return self._queues[key]


class _Queue:
    """It lasts for as long as it has anything to ask for or to give back."""

    def __init__(
        self, store: Store, worker_id: str, limit: RateLimit, on_empty: Callable[[], object]
    ) -> None:
        self._store, self._worker_id, self._limit = store, worker_id, limit
        self._on_empty = on_empty
        self._waiting: dict[str, tuple[float, asyncio.Future[None]]] = {}
        self._finished: set[str] = set()
        self._has_changed = ChangeSignal()
        self._reclaimed_at = 0.0
        self.task = asyncio.create_task(self._serve())

    def join(self, id: str) -> asyncio.Future[None]:
        self._waiting[id] = time.monotonic(), asyncio.get_running_loop().create_future()
        return self._waiting[id][1]

    def leave(self, id: str) -> None:
        """Even a call that still waits gives its permit back, since that may be on its way."""
        self._waiting.pop(id, None)
        self._finished.add(id)
        self._has_changed.set()

    async def _serve(self) -> None:
        while self._waiting or self._finished:
            self._has_changed.clear()
            try:
                pause = await self._exchange()
            except Exception as error:  # an outage is waited out, so this one will not pass
                while self._waiting:
                    self._waiting.popitem()[1][1].set_exception(error)
                await asyncio.sleep(_LONGEST_POLL)  # the permits to give back are tried again
                continue
            if self._waiting:
                await self._has_changed.wait_at_most(pause)
        self._on_empty()

    async def _exchange(self) -> float:
        """Returns how long to wait before the next."""
        now, finished = time.monotonic(), set(self._finished)
        if reclaims := now - self._reclaimed_at > _RECLAIM_INTERVAL:
            self._reclaimed_at = now
        oldest = islice(self._waiting.items(), _MOST_ASKED)
        ask = PermitExchange(
            limit=self._limit,
            worker_id=self._worker_id,
            finished=finished,
            waiting=[(id, now - since) for id, (since, _) in oldest],
            reclaims=reclaims,
        )
        grant = await self._store.write(permits.exchange, self._store.locks, ask)
        self._finished -= finished
        for id in grant.ids:
            if waiter := self._waiting.pop(id, None):
                waiter[1].set_result(None)
        return min(max(grant.full_for, _POLL), _LONGEST_POLL)


async def _until_stopping(limit: RateLimit) -> None:
    """A worker that is told to stop leaves the wait to a peer, since nothing has begun."""
    while True:
        with suppress(TimeoutError):
            await asyncio.wait_for(activity.wait_for_worker_shutdown(), _LONG_WAIT)
            raise WorkerStopping
        log().warning("still waiting for a rate limit", limit=limit.name)
