"""Carrying an erasure on, one short step at a time.

Each step reads from the store what is left, so any worker or client may take the next one, and two
that take the same one do no harm. A history is deleted before the row that names it. Otherwise a
crash in between would leave a history that nothing leads to.
"""

import asyncio
import sqlite3
import time
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from perdure.client import file_snapshots
from perdure.core.errors import DamagedValue, PerdureError, StoreUnavailable
from perdure.core.records.erasures import ErasureStage, Selection
from perdure.embedded import leftovers
from perdure.embedded.server_record import read_record
from perdure.observability.redaction import describe
from perdure.plumbing import sqlite_files
from perdure.runtime.sweeper import NotOver
from perdure.store.engine.database import FilesNotCleared
from perdure.store.erasure import accounts, finding, jobs, removing, salvage
from perdure.store.erasure.coverage import Condition
from perdure.store.erasure.jobs import Job
from perdure.store.jobs import batches, schedules
from perdure.store.outbox import OutboxEntry
from perdure.store.search import indexing
from perdure.store.sessions import cleanup, tombstones
from perdure.store.transaction import Transaction
from perdure.store.workers import workers
from perdure.temporal import histories
from perdure.temporal import schedules as temporal_schedules
from perdure.temporal.api import TemporalApi, batch_workflow_id
from perdure.temporal.histories import RunRef

Which = Callable[[Transaction, Selection], Condition]
_GRACE_SECONDS = 5.0
"""How long workers get to end the replies that were interrupted."""
_LONGEST_START_SECONDS = 120.0
_TURN_SECONDS, _PATIENCE_SECONDS = 5.0, 3.0


class Waiting(Exception):
    """Something else must happen before an erasure can go on. The message says what."""


class Eraser:
    def __init__(self, api: TemporalApi, home: Path) -> None:
        self._api, self._store, self._home = api, api.store.bulk, home

    async def see_to(self, entry: OutboxEntry) -> None:
        """A worker's turn is short, so that the entry's lease does not run out under it."""
        until = time.monotonic() + _TURN_SECONDS
        try:
            while await self.step(entry.session):
                if time.monotonic() > until:
                    raise NotOver(0)
        except Waiting:
            raise NotOver(1) from None

    async def step(self, id: str) -> bool:
        """Says whether there was one to take. What holds it up is noted, and raised."""
        if (job := await self._store.read(jobs.find, id)) is None or job.info.is_done:
            return False
        try:
            await self._store.write_durably(jobs.move, job, *await self._take(job))
        except StoreUnavailable:
            raise
        except Exception as error:
            if isinstance(error, DamagedValue) and job.wanted and await self._salvage(job):
                return True
            reason = str(error) if isinstance(error, Waiting | PerdureError) else describe(error)
            await self._store.write(jobs.note_wait, id, reason)
            raise
        return True

    async def _take(self, job: Job) -> tuple[ErasureStage, str]:
        """Returns the stage to go on with, and the id after which."""
        if (wanted := job.wanted) is None:
            if job.info.stage == "snapshots":
                await self._drop_snapshots(job)
                return "files", ""
            await self._clear_files(job)
            return "done", ""
        match job.info.stage:
            case "jobs":
                await self._end_jobs(job, wanted)
                return "stopping", ""
            case "stopping":
                ids = await self._page(job, _busy)
                await self._interrupt(ids)
                return ("stopping", ids[-1]) if ids else ("histories", "")
            case "histories":
                # A cluster takes up to a minute over each deletion, so all are asked for at once.
                ids = await self._page(job, finding.every)
                await self._end_replies(wanted, ids)
                await histories.delete(self._api, await self._runs_of(wanted, ids))
                return ("histories", ids[-1]) if ids else ("forks", "")
            case "forks":  # they come first, since only their sources lead to them
                ids = await self._erase_page(job, wanted, is_fork=True)
                return ("forks", ids[-1]) if ids else ("sessions", "")
            case "sessions":
                if ids := await self._erase_page(job, wanted, is_fork=False):
                    return "sessions", ids[-1]
                return ("snapshots" if wanted.is_by_age else "accounts"), ""
        return await self._strip_accounts(job, wanted)

    async def _salvage(self, job: Job) -> bool:
        """Says whether the selection had any damaged value."""
        found = [await self._write(salvage.outside_sessions, job.wanted)]
        job = job.but(after="")
        while ids := await self._page(job, finding.every):
            found += [await self._write(salvage.session, id) for id in ids]
            job = job.but(after=ids[-1])
        return any(found)

    async def _end_jobs(self, job: Job, wanted: Selection) -> None:
        id = job.info.id
        cancelled = await self._write(removing.shut_out, id)
        for schedule in await self._store.read(finding.schedules, wanted):
            if await temporal_schedules.find_own(self._api, schedule):
                await temporal_schedules.remove(self._api, schedule)
            await self._write(removing.schedule, id, schedule)
        for batch in cancelled:
            # An item that started after its session was erased would make that anew, for nobody.
            await self._allow_workers(partial(self._store.read, removing.is_starting_items, batch))
            await self._write(removing.batch, id, batch)

    async def _interrupt(self, ids: Sequence[str]) -> None:
        for session in ids:
            await self._write(removing.stop, session)

    async def _end_replies(self, wanted: Selection, ids: Sequence[str]) -> None:
        if wanted.is_by_age:
            return
        await self._interrupt(await self._store.read(finding.busy, ids))
        locks = self._store.locks
        await self._allow_workers(partial(self._store.read, removing.is_working, locks, ids))
        for session in await self._store.read(finding.busy, ids):
            await self._write(removing.end_by_force, session)

    async def _erase_page(self, job: Job, wanted: Selection, *, is_fork: bool) -> list[str]:
        ids = await self._page(job, finding.others_forks if is_fork else finding.own)
        await self._end_replies(wanted, ids)
        await self._delete_for_good(partial(self._runs_of, wanted, ids))
        for session in ids:
            # A message may have started a run that no worker has opened, and the store cannot tell.
            if not (wanted.is_by_age and await self._api.open_run_once_settled(session)):
                await self._write(removing.session, job.info.id, session, is_fork=is_fork)
        return ids

    async def _strip_accounts(self, job: Job, wanted: Selection) -> tuple[ErasureStage, str]:
        id, store = job.info.id, self._store
        if not job.after:
            if await store.read(lambda tx: finding.page(tx, finding.every(tx, wanted), "")):
                return "jobs", ""  # they have begun something meanwhile
            if await self._write(removing.shared_storage, id):
                return "accounts", ""
            if any(left := await store.read(accounts.some_left, wanted)):
                await self._write(removing.accounts_left, id, *left)
                return "accounts", ""
            await self._write(removing.lift_pauses, id)
            await self._delete_for_good(partial(self._runs_of_jobs, job))
            await self._write(
                tombstones.add, [batch_workflow_id(id, store.id) for id in job.batches]
            )
        named, last = await store.read(accounts.named_sums, wanted, job.after)
        await self._write(removing.sums, id, named)
        return ("accounts", last) if last else ("snapshots", "")

    async def _drop_snapshots(self, job: Job) -> None:
        """A worker that is down drops its own as it starts."""
        await file_snapshots.drop_erased(self._store, self._home)
        late: list[str] = []

        async def is_any_late() -> bool:
            live = await self._store.read(workers.live, self._store.locks, None)
            swept_by = (await self._store.read(jobs.find, job.info.id) or job).swept_by
            # A process that only runs a replay is listed as a worker too, with no agents.
            late[:] = (one.identity for one in live if one.agents and one.id not in swept_by)
            return bool(late)

        if not await _ends_within(_PATIENCE_SECONDS, is_any_late):
            raise Waiting(f"Worker {late[0]} has yet to drop its snapshots of files. See its log.")

    async def _clear_files(self, job: Job) -> None:
        await indexing.purge(self._store)
        try:
            await self._store.clear_files(always_rewrites=not job.is_routine)
        except FilesNotCleared as error:
            raise Waiting(str(error)) from None
        record, file = read_record(self._home), self._home / "temporal.db"
        address = self._api.temporal.service_client.config.target_host
        if record and file.exists() and address.endswith(f":{record.port}"):
            await self._clear_embedded_server(job, file)

    async def _clear_embedded_server(self, job: Job, file: Path) -> None:
        long_ago = self._store.now() - _LONGEST_START_SECONDS
        erased_at = await self._store.read(tombstones.since, long_ago)

        def clear() -> None:
            leftovers.delete(file, lambda id, began: began < (erased_at(id) or long_ago))
            sqlite_files.clear(file, always_rewrites=not job.is_routine)

        try:
            await asyncio.to_thread(clear)
        except sqlite3.Error as error:
            raise Waiting(f"The embedded server's {file} cannot be cleared: {error}.") from None

    async def _runs_of(self, wanted: Selection, ids: Sequence[str]) -> set[RunRef]:
        first_runs: dict[str, list[str]] = {}
        for session in ids:
            first_runs |= await self._store.read(cleanup.runs_of, session)
        return await histories.of_sessions(self._api, first_runs, open_too=not wanted.is_by_age)

    async def _runs_of_jobs(self, job: Job) -> set[RunRef]:
        """An id that is in the store again has been taken by somebody else."""
        found: set[RunRef] = set()
        for id in job.batches:
            if not await self._store.read(batches.task_queue_of, id):
                found |= await histories.of_batch(self._api, id)
        for id in job.schedules:
            if not await self._store.read(schedules.find, id):
                found |= await histories.of_schedule(self._api, id, open_too=True)
        return found

    async def _delete_for_good(self, find: Callable[[], Awaitable[set[RunRef]]]) -> None:
        asked: set[RunRef] = set()

        async def is_any_left() -> bool:
            await histories.delete(self._api, (runs := await find()) - asked)
            asked.update(runs)
            return bool(runs)

        if not await _ends_within(_PATIENCE_SECONDS, is_any_left):
            raise Waiting("Temporal has yet to delete some histories, which can take it a minute.")

    async def _allow_workers(self, is_busy: Callable[[], Awaitable[bool]]) -> None:
        if await self._store.read(workers.live, self._store.locks, None):
            await _ends_within(_GRACE_SECONDS, is_busy)

    async def _page(self, job: Job, which: Which) -> list[str]:
        wanted = job.wanted
        assert wanted is not None
        return await self._store.read(lambda tx: finding.page(tx, which(tx, wanted), job.after))

    async def _write(self, work: Callable[..., Any], *args: Any, **named: Any) -> Any:
        """An erasure has SQLite's lock for at most half of the time, so that replies go on."""
        began = time.monotonic()
        result = await self._store.write(work, *args, **named)
        await asyncio.sleep(min(time.monotonic() - began, 1))
        return result


def _busy(tx: Transaction, wanted: Selection) -> Condition:
    return finding.every(tx, wanted) & finding.IS_BUSY


async def _ends_within(seconds: float, goes_on: Callable[[], Awaitable[bool]]) -> bool:
    until = time.monotonic() + seconds
    while await goes_on():
        if time.monotonic() > until:
            return False
        await asyncio.sleep(0.05)
    return True
