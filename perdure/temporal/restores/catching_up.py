"""Bringing a restored store into agreement with Temporal, and with what may have happened since.

Workers do this by themselves, and so does `perdure recover`. Each part is a transaction that finds
nothing to do the second time, and no effect begins until the last. So any number of processes may
do it at once, and any of them may be killed.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial

from perdure.core.errors import StoreUnavailable
from perdure.core.ledger.pauses import ONCE_OR_QUOTA
from perdure.core.safety.restores import CLOCK_MARGIN, ENDING, Repair, Trail
from perdure.observability.log import log
from perdure.observability.redaction import describe
from perdure.store.reads import queries
from perdure.store.restores import continuity, inventory, losses
from perdure.store.restores.continuity import State
from perdure.store.restores.inventory import Inventory
from perdure.store.restores.losses import Case
from perdure.store.transaction import Transaction
from perdure.temporal import schedules
from perdure.temporal.api import TemporalApi
from perdure.temporal.restores import trails, witness

_ITEMS_AT_ONCE = 50
_PAUSE = Repair(
    action="pause",
    kind="tools",
    id=ONCE_OR_QUOTA,
    detail=f"Keys and sums may be lost. Lift this with `perdure unpause --tool {ONCE_OR_QUOTA}`.",
)


async def plan(api: TemporalApi, state: State) -> list[Repair]:
    """What `catch_up` would do."""
    cases, held = await _gather(api, state)
    found = [await api.store.bulk.read(losses.describe, case) for case in cases]
    return [_PAUSE, *filter(None, found), *await _of_jobs(api, held, cases, state)]


async def catch_up(api: TemporalApi) -> list[Repair]:
    footing = await api.store.read(continuity.footing)
    if footing.state not in (State.BEHIND, State.BLIND):
        return []
    cases, held = await _gather(api, state := State(footing.state))
    for work in (jobs := await _of_jobs(api, held, cases, state)).values():
        await api.store.bulk.write(work)
    ended = [await _end(api, case) for case in cases]
    await api.store.write_durably(continuity.note_caught_up, footing.noticed_at)
    return [_PAUSE, *filter(None, ended), *jobs]


async def see_to_loss(api: TemporalApi, session: str, run_id: str, is_certain: bool) -> None:
    """A run has asked for what the store lacks. If that shows a restore, it is declared.

    The witness may not have heard of that run's work, if its worker died just after doing it.
    """
    store, now = api.store, api.store.now()
    trail = await trails.read(api, session, run_id, now)
    if not (trail and trail.is_open) or await witness.is_temporal_older(api):
        return
    reply = await store.read(queries.find_reply, trail.reply_id)
    if not reply and trail.start.get("store") != store.id:  # it may be another store's
        return
    trail.is_opaque = is_certain
    case = Case(reply.root_session if reply else session, trail.reply_id, [trail])
    if reply and reply.root_reply != reply.id:
        root = await trails.read(api, reply.root_session, None, now)
        case = Case(reply.root_session, reply.root_reply, [*filter(None, [root]), trail])
    if await store.bulk.read(losses.describe, case):
        if not (await store.read(continuity.footing)).state:
            await store.write_durably(continuity.declare, State.BEHIND)
        await _end(api, case)


async def _end(api: TemporalApi, case: Case) -> Repair | None:
    """The store goes first, so that whoever finds the run closed finds its doubts too."""
    try:
        repair = await api.store.bulk.write(losses.end, case)
    except StoreUnavailable:
        raise
    except Exception as error:  # one damaged session must not hold up all others
        detail = f"Its run was stopped, but its losses are not recorded. {describe(error)}"
        repair = Repair(action="leave", kind="reply", id=case.session, detail=detail)
    if repair:
        log().warning(repair.detail, session=case.session, in_doubt=list(repair.in_doubt))
    has_ended = await api.store.read(losses.has_ended, case.reply_id)
    if repair or has_ended:
        for trail in (trail for trail in case.trails if trail.is_open):
            await trails.terminate(api, trail.session, trail.run_id, ENDING)
    return repair


async def _of_jobs(
    api: TemporalApi, held: Inventory, cases: list[Case], state: State
) -> dict[Repair, Callable[[Transaction], None]]:
    """What may have run, and left no history. An erasure deletes those, and so does retention."""
    items = "Its items that have no history may have run. They fail, until someone retries them."
    firings = "Its firings up to now may have run, so none is made up for."
    is_blind, seen = state is State.BLIND, {case.session for case in cases if case.trails}
    jobs: dict[Repair, Callable[[Transaction], None]] = {}
    worked_until = math.inf if is_blind else (await witness.hear(api)).at + CLOCK_MARGIN
    for id in await api.store.read(inventory.batches_before, held.batches, worked_until):
        unsure = await api.store.bulk.read(inventory.unfinished_items, id)
        queued = 0 if is_blind else await trails.queued_items(api, id)
        while unsure and unsure[-1] not in seen and (queued := queued - 1) >= 0:
            unsure.pop()
        if unsure := [session for session in unsure if is_blind or session not in seen]:
            repair = Repair(action="fail", kind="batch", id=id, detail=items)
            jobs[repair] = partial(losses.fail_items, batch_id=id, sessions=unsure)
    for info in held.schedules:
        is_owed = info.at and info.at != info.last_at
        if is_blind or (is_owed and not await schedules.find_own(api, info.id)):
            repair = Repair(action="skip", kind="schedule", id=info.id, detail=firings)
            jobs[repair] = partial(losses.skip_firings, schedule_id=info.id)
    return jobs


async def _gather(api: TemporalApi, state: State) -> tuple[list[Case], Inventory]:
    """Every reply that may have moved since the store was copied, oldest first."""
    stored, held = await api.store.read(continuity.row), await api.store.bulk.read(inventory.read)
    noticed_at = stored.noticed_at if stored.state == state else api.store.now()
    since, is_blind = max((stored.beat_at or 0) - CLOCK_MARGIN, 0), state is State.BLIND
    by_reply: dict[str, list[Trail]] = defaultdict(list)
    for trail in sorted(await _trails(api, held, since, noticed_at), key=lambda t: t.started_at):
        by_reply[trail.reply_id].append(trail)

    def tree(reply_id: str) -> list[Trail]:
        own = by_reply.get(reply_id, [])
        below = {call.child.id for trail in own for call in trail.calls.values() if call.child}
        return [*own, *(trail for child in sorted(below) for trail in tree(child))]

    roots = {one.id: (one.session, one.created_at) for one in held.replies if not one.root_id}
    for reply_id, (first, *_) in by_reply.items():
        if first.is_root:
            roots.setdefault(reply_id, (first.session, first.started_at))
    cases = [
        Case(session, id, tree(id), is_blind and began < noticed_at, since)
        for id, (session, began) in sorted(roots.items(), key=lambda root: root[1][1])
    ]
    seen = {trail.session for own in by_reply.values() for trail in own}
    for session, reply_id, start in held.queued:
        if reply_id not in roots and (is_blind or session not in seen):
            cases.append(Case(session, reply_id, [], is_blind, since, start))
    return cases, held


async def _trails(api: TemporalApi, held: Inventory, since: float, at: float) -> list[Trail]:
    """Lists lag, so whatever the store would start or go on with is also looked up by its id."""
    found: dict[str, Trail] = {}

    async def read(runs: Iterable[tuple[str, str | None]]) -> int:
        new = await trails.each(lambda run: trails.read(api, *run, at), runs)
        found.update({trail.run_id: trail for trail in new})
        return len(new)

    async def look_up(sessions: Iterable[str]) -> bool:
        """Whether any of them has a run."""
        unknown = (wanted := set(sessions)) - {trail.session for trail in found.values()}
        return bool(await read((session, None) for session in unknown)) or unknown != wanted

    queues = {api.task_queue, *held.queues}
    for where in (trails.RUNNING, f"CloseTime > {trails.as_time(since)}"):
        await read((run.id, run.run_id) for run in await trails.listed(api, queues, where))
    sessions = {one.session for one in held.replies} | {session for session, *_ in held.queued}
    await read((one, None) for one in sessions - {t.session for t in found.values() if t.is_open})
    for batch in held.batches:
        items = await api.store.bulk.read(inventory.unfinished_items, batch)
        for first in range(0, len(items), _ITEMS_AT_ONCE):
            if not await look_up(items[first : first + _ITEMS_AT_ONCE]):
                break
    outlines = [call for trail in found.values() for call in trail.calls.values()]
    await look_up(call.child.id for call in outlines if call.child)
    return list(found.values())
