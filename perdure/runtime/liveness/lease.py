"""A worker's proof of life, and its watch over its peers.

Both run on a thread with a connection of its own, so a blocked event loop does not stop them.
"""

import asyncio
import math
import threading
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future
from contextlib import asynccontextmanager, suppress
from functools import partial

from perdure.core.errors import StoreError, StoreUnavailable
from perdure.observability.log import log
from perdure.runtime.liveness.failure_detector import Suspicion, suspect
from perdure.store import Store
from perdure.store.workers import workers
from perdure.store.workers.workers import Registration

_LOOK_INTERVAL = 0.1
_RENEWALS_PER_LEASE = 5
_FAILURES_BEFORE_WARNING = 10


class Lease:
    def __init__(
        self, store: Store, worker: Registration, on_lost: Callable[[Suspicion], None]
    ) -> None:
        self._store, self._worker, self._on_lost = store, worker, on_lost
        self._loop = asyncio.get_running_loop()
        self._is_over = threading.Event()
        self._suspicions: list[Suspicion] = []
        self._looked_at = time.monotonic()
        self._renewed_at = self._failed_at = -math.inf
        self._pinged_at = math.inf
        """When the event loop was sent the callback that it has not run yet."""

    @asynccontextmanager
    async def held(self) -> AsyncIterator[None]:
        first_renewal: Future[None] = Future()
        first_renewal.set_running_or_notify_cancel()
        thread = threading.Thread(
            target=self._keep, args=[first_renewal], name="perdure-lease", daemon=True
        )
        thread.start()
        try:
            await asyncio.wrap_future(first_renewal)
            yield
        finally:
            self._is_over.set()
            await asyncio.to_thread(thread.join)

    def _keep(self, first_renewal: Future[None]) -> None:
        failures = 0
        while not (self._is_over.is_set() or self._loop.is_closed()):
            try:
                self._renew()
                if not first_renewal.done():
                    first_renewal.set_result(None)
                self._look()
                failures = 0
            except Exception as error:  # if this thread ended, a live worker would seem lost
                if not (first_renewal.done() or isinstance(error, StoreUnavailable)):
                    first_renewal.set_exception(error)
                self._renewed_at, self._failed_at = -math.inf, time.monotonic()
                self._suspicions = []
                if (failures := failures + 1) == _FAILURES_BEFORE_WARNING:
                    log().warning(f"This worker cannot renew its lease. {error}")
            # A lost connection has taken the lock with it, so the first retry does not wait.
            self._is_over.wait(0 if failures == 1 else _LOOK_INTERVAL)
        with suppress(StoreError):  # its peers will find its lease run out
            self._store.run_here("write", workers.leave, self._worker.id)
        self._store.locks.discard(self._worker.id)
        self._store.disconnect()

    def _renew(self) -> None:
        now, worker = time.monotonic(), self._worker
        if now - self._renewed_at < worker.lease_seconds / _RENEWALS_PER_LEASE:
            return
        is_blocked = now - self._pinged_at > worker.lease_seconds
        if self._pinged_at == math.inf:
            self._pinged_at = now
            self._tell_loop(self._answer_ping)
        self._store.run_here("write", workers.renew, self._store.locks, worker, is_blocked)
        self._renewed_at = now

    def _answer_ping(self) -> None:
        self._pinged_at = math.inf

    def _look(self) -> None:
        locks = self._store.locks
        peers, have_recovered = self._store.run_here("read", workers.peers_of, locks, self._worker)
        now = time.monotonic()
        after_outage = not have_recovered or now - self._failed_at < locks.recovery_seconds
        gap = now - self._looked_at
        self._suspicions = suspect(self._suspicions, peers, gap, after_outage=after_outage)
        self._looked_at = now
        for one in self._suspicions:
            if one.is_lost and self._store.run_here("write", workers.declare_lost, locks, one.peer):
                self._tell_loop(partial(self._on_lost, one))

    def _tell_loop(self, callback: Callable[[], None]) -> None:
        with suppress(RuntimeError):  # it has closed
            self._loop.call_soon_threadsafe(callback)
