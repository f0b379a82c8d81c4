"""The permits of rate limits. All times here are the database's, since hosts' clocks differ."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from sqlalchemy import Double, bindparam, case, delete, func, insert, null, select, update

from perdure.core.records.rate_limits import RateLimit, Request, share_of
from perdure.store.engine.prepared_statements import IsAmong, Prepared
from perdure.store.schema import permit_requests as requests
from perdure.store.schema import permits
from perdure.store.transaction import Transaction
from perdure.store.workers import workers
from perdure.store.workers.worker_locks import WorkerLocks

_MINUTE = 60.0
# A call reaches its provider a little after its permit is taken, and the provider counts from then.
# So a permit counts for a minute from the call's end, or from this much later if that is sooner.
_TIME_TO_ARRIVE = 5.0
# A worker that has not asked again for this long is dead or blocked, and loses its turn.
_REQUEST_SECONDS = 2.0

_OF_LIMIT, _IS_HELD = permits.c.name == bindparam("limit"), permits.c.worker_id.is_not(None)
_ARE_THESE = IsAmong(permits.c.id, bindparam("ids"))
_UNTIL = bindparam("until", type_=Double)
_RELEASE = Prepared(
    update(permits)
    .where(_ARE_THESE)
    .values(
        worker_id=null(),
        counts_until=case((permits.c.counts_until > _UNTIL, _UNTIL), else_=permits.c.counts_until),
    )
)
_FORGET = Prepared(
    delete(permits).where(_OF_LIMIT, permits.c.counts_until <= bindparam("now"), ~_IS_HELD)
)
_TAKEN = Prepared(select(permits.c.id).where(_ARE_THESE))
_HELD = Prepared(
    select(permits.c.worker_id, func.count())
    .where(_OF_LIMIT, _IS_HELD)
    .group_by(permits.c.worker_id)
)
_COUNTED = Prepared(
    select(func.count(), func.min(permits.c.counts_until)).where(
        _OF_LIMIT, permits.c.counts_until > bindparam("now")
    )
)
_ADD = Prepared(insert(permits))
_IS_REQUEST = requests.c.name == bindparam("limit")
_WITHDRAW = Prepared(
    delete(requests).where(
        _IS_REQUEST,
        (requests.c.worker_id == bindparam("worker"))
        | (requests.c.renewed_at < bindparam("stale")),
    )
)
_REQUESTS = Prepared(select(*requests.c["since", "worker_id", "wanted"]).where(_IS_REQUEST))
_REQUEST = Prepared(insert(requests))


@dataclass(frozen=True, kw_only=True)
class PermitExchange:
    """What one worker gives back to a limit, and what it wants of it."""

    limit: RateLimit
    worker_id: str
    finished: Collection[str]
    waiting: Sequence[tuple[str, float]]
    """The id that each call's permit is to have, and how long it has waited. Oldest first."""
    reclaims: bool
    """Whether to look for the permits of dead workers too, which takes longer."""


@dataclass(frozen=True)
class Grant:
    ids: Collection[str] = ()
    full_for: float = 0
    """For how many seconds `per_minute` is sure to leave no room."""


def exchange(tx: Transaction, locks: WorkerLocks, ask: PermitExchange) -> Grant:
    connection, limit = tx.connection, ask.limit
    tx.lock_session(f"perdure-limit-{limit.name}")
    now = tx.now
    if ask.finished:
        _RELEASE.run(connection, [{"ids": IsAmong.pack(ask.finished), "until": now + _MINUTE}])
    _FORGET.run(connection, [{"limit": limit.name, "now": now}])
    stale = now - _REQUEST_SECONDS
    _WITHDRAW.run(connection, [{"limit": limit.name, "worker": ask.worker_id, "stale": stale}])
    if not ask.waiting:
        return Grant()
    # A transaction whose commit seemed to fail is run again, and must find what it has taken.
    if taken := _TAKEN.rows(connection, ids=IsAmong.pack(id for id, _ in ask.waiting)):
        return Grant([id for (id,) in taken])

    room, full_for = _room(tx, locks, ask, now)
    own = Request(now - ask.waiting[0][1], ask.worker_id, len(ask.waiting))
    others = (Request(*row) for row in _REQUESTS.rows(connection, limit=limit.name))
    granted = [id for id, _ in ask.waiting[: share_of(own, others, room)]]
    row = {"name": limit.name, "worker_id": ask.worker_id}
    until = now + _TIME_TO_ARRIVE + _MINUTE if limit.per_minute else now
    _ADD.run(connection, [row | {"id": id, "counts_until": until} for id in granted])
    if left := ask.waiting[len(granted) :]:
        request = {"wanted": len(left), "since": now - left[0][1], "renewed_at": now}
        _REQUEST.run(connection, [row | request])
    return Grant(granted, full_for)


def _room(
    tx: Transaction, locks: WorkerLocks, ask: PermitExchange, now: float
) -> tuple[int, float]:
    """How many more calls may begin, and `Grant.full_for`."""
    limit, rooms, full_for = ask.limit, [], 0.0
    held = dict(_HELD.rows(tx.connection, limit=limit.name))
    if ask.reclaims and (others := held.keys() - {ask.worker_id}):
        for dead in others - {worker.id for worker in workers.live(tx, locks, None)}:
            its = (permits.c.name == limit.name) & (permits.c.worker_id == dead)
            tx.execute(update(permits).where(its).values(worker_id=None))
            del held[dead]
    if limit.concurrent:
        rooms.append(limit.concurrent - sum(held.values()))
    if limit.per_minute:
        [(counted, first_free)] = _COUNTED.rows(tx.connection, limit=limit.name, now=now)
        rooms.append(limit.per_minute - counted)
        if counted >= limit.per_minute:
            full_for = first_free - now
    return min(rooms), full_for
