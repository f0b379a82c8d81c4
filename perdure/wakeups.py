"""Sending the signals that `store/wakeups.py` has on record."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress

from perdure.contracts.public import Signal
from perdure.core.errors import ServerUnavailable, StoreError
from perdure.store import hosts, wakeups
from perdure.store.wakeups import Wakeup
from perdure.store.workers import Registration
from perdure.temporal_api import TemporalApi

_SWEEP_INTERVAL = 2.0


async def send_wakeups(api: TemporalApi, due: Sequence[Wakeup]) -> bool:
    """Says whether it has sent any. Those that it cannot send are left to the workers."""
    with suppress(ServerUnavailable, StoreError):
        for wakeup in due:
            await api.signal(wakeup.session, Signal.WAKE, None)
        if due:
            await api.store.write(wakeups.remove, due)
            return True
    return False


async def sweep_for_ever(api: TemporalApi, worker: Registration) -> None:
    """Send what senders have left behind, and resume the calls that await this worker's host."""
    store = api.store
    while True:
        due = []
        with suppress(StoreError):
            due += await store.read(wakeups.older_than, _SWEEP_INTERVAL)
            if worker.host is not None and await store.read(hosts.is_awaited, worker):
                due += await store.write(hosts.resume_some, worker)
        if not await send_wakeups(api, due):
            await asyncio.sleep(_SWEEP_INTERVAL)
