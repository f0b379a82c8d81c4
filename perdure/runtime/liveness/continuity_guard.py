"""Keeping a worker from acting on a store that has gone back in time.

`store/restores/continuity.py` tells how that is noticed. All of it happens beside the steps, which
only compare what they have read with what this guard has last checked.
"""

import asyncio
import math
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import replace

from temporalio import activity

from perdure.core.errors import (
    ConfigurationError,
    PerdureError,
    ServerUnavailable,
    StoreUnavailable,
)
from perdure.core.ledger.pauses import ONCE_OR_QUOTA
from perdure.observability.log import log
from perdure.runtime.step import WorkerStopping
from perdure.store import Store
from perdure.store.changes import ChangeSignal
from perdure.store.restores import continuity
from perdure.store.restores.continuity import Claimed, Evidence, Footing, State
from perdure.store.workers import workers
from perdure.store.workers.workers import Registration
from perdure.temporal.api import TemporalApi
from perdure.temporal.restores import catching_up, unwitnessed, witness

_LOOK_SECONDS, _BRIEFLY, _LAST_BEAT_SECONDS = 0.5, 0.05, 1.0
# Temporal bills each beat, so there is none without work, and at most one in this many seconds.
_AFTER_EFFECTS, _AFTER_OTHER_WORK = 1.0, 5.0
_CLOCK_MARGIN = 5.0
_IS_A_COPY = (
    "This store is a backup, and whatever was under way in it may have happened since. "
    "Run `perdure recover` before any worker uses it."
)


async def refuse_a_copy(store: Store) -> None:
    if (await store.with_timeout(math.inf).read(continuity.footing)).state == State.COPY:
        raise ConfigurationError(_IS_A_COPY)


class ContinuityGuard:
    def __init__(self, api: TemporalApi, worker: Registration) -> None:
        self._api, self._store, self._worker = api, api.store, worker
        self._checked: Footing | None = None
        self._is_sure, self._may_work = asyncio.Event(), asyncio.Event()
        self._has_news = ChangeSignal()
        self._beat = self._told = 0
        self._beat_at = -math.inf
        self._has_worked = False
        self._claims: list[Claimed] = []
        self._warned: str | None = None

    @asynccontextmanager
    async def standing(self) -> AsyncIterator[None]:
        """Check the store before any work, and tell the witness of the last work afterwards."""
        await refuse_a_copy(self._store)
        await self._look()
        try:
            yield
        finally:
            with suppress(PerdureError, TimeoutError):
                async with asyncio.timeout(_LAST_BEAT_SECONDS):
                    await self._count_beat()

    async def watch_for_ever(self) -> None:
        while True:
            await self._has_news.wait_at_most(_LOOK_SECONDS)
            await self._look()

    def note_work(self) -> None:
        if not self._has_worked:
            self._has_worked = True
            self._has_news.set()

    def note_claim(self, claimed: Claimed) -> None:
        self._claims.append(claimed)
        self._has_worked = True
        if len(self._claims) == 1:
            self._has_news.set()

    def is_sure_of(self, footing: Footing) -> bool:
        return self._is_sure.is_set() and footing == self._checked and footing.beat >= self._beat

    async def until_checked(self) -> None:
        """For a step that has read a footing of which this is not sure. It then reads again."""
        self._has_news.set()
        await asyncio.sleep(_BRIEFLY)
        await self._is_sure.wait()

    @property
    def may_work(self) -> bool:
        return self._may_work.is_set()

    async def until_work_may_begin(self) -> None:
        while not self.may_work:
            if activity.is_worker_shutdown():
                raise WorkerStopping
            await asyncio.sleep(_BRIEFLY)

    def may_have_lost_attempt(self) -> bool:
        """Whether an earlier attempt at this activity may have made a claim that a restore lost."""
        if not (self._checked and (noticed_at := self._checked.noticed_at)):
            return False
        info = activity.info()
        return info.attempt > 1 and info.scheduled_time.timestamp() < noticed_at + _CLOCK_MARGIN

    async def see_to_loss(self, is_certain: bool) -> None:
        info = activity.info()
        session, run_id = str(info.workflow_id), str(info.workflow_run_id)
        await catching_up.see_to_loss(self._api, session, run_id, is_certain)
        self._has_news.set()

    async def _look(self) -> None:
        try:
            if not self.is_sure_of(await self._store.read(continuity.footing)):
                await self._check()
            pause = _AFTER_EFFECTS if self._claims else _AFTER_OTHER_WORK
            if time.monotonic() - self._beat_at >= pause:
                await self._count_beat()
        except (StoreUnavailable, ServerUnavailable) as error:
            if not self._is_sure.is_set():
                self._warn(f"Tools wait until the store has been compared with Temporal. {error}")

    async def _check(self) -> None:
        store = self._store
        self._is_sure.clear()
        known = await self._evidence()
        known = replace(known, has_lost_work=await unwitnessed.has_lost_work(self._api, known.at))
        incarnation = await store.write_durably(continuity.vouch, self._worker.id, known)
        await self._hear_peers(incarnation)
        footing = await store.read(continuity.footing)
        if footing.state:
            self._may_work.clear()
        if footing.state == State.COPY:
            return self._warn(_IS_A_COPY)
        del self._claims[: len(known.claims) if footing.state else 0]
        if footing.state:
            log().error(
                "The store has gone back in time, as after a restore or a failover. Replies that "
                "had gone further are ended, with their effects in doubt. Tools with once or a "
                f"quota are paused until `perdure unpause --tool {ONCE_OR_QUOTA}`."
            )
            await catching_up.catch_up(self._api)
            footing = await store.read(continuity.footing)
        if footing.incarnation == incarnation and not footing.state:
            self._checked, self._warned = footing, None
            self._is_sure.set()
            self._may_work.set()
        return None

    async def _hear_peers(self, incarnation: str) -> None:
        """Only the worker that made a claim knows of it until its next beat.

        After an outage a live worker's lease may seem to have run out, so all are waited for then.
        """
        store, deadline = self._store, time.monotonic() + self._worker.lease_seconds
        among = None
        if self._checked is None:
            among = {one.id for one in await store.read(workers.live, store.locks, None)}
        while time.monotonic() < deadline and await store.read(
            continuity.lacks_word, incarnation, among
        ):
            await asyncio.sleep(_BRIEFLY)

    async def _count_beat(self) -> None:
        if not (self._has_worked and self._checked and self._is_sure.is_set()):
            return None
        self._has_worked, self._beat_at = False, time.monotonic()
        try:
            known = await self._evidence()
            beat = await self._store.write_durably(continuity.count_beat, self._checked, known)
            if beat is None:
                self._has_worked = True
                return self._is_sure.clear()
            self._beat = beat
            del self._claims[: len(known.claims)]
            await witness.tell(self._api, beat)
            self._told = beat
            return await self._store.write(continuity.note_witnessed, beat)
        except BaseException:
            self._has_worked = True
            raise

    async def _evidence(self) -> Evidence:
        heard = await witness.hear(self._api)
        if heard.is_temporal_older:
            self._warn("Temporal has lost work that the store has. Run `perdure recover`.")
        is_behind = witness.lacks(heard.witness, self._told)
        self._told = max(self._told, heard.witness)
        return replace(heard, beat=self._beat, claims=[*self._claims], is_witness_behind=is_behind)

    def _warn(self, message: str) -> None:
        if message != self._warned:
            self._warned = message
            log().error(message)
