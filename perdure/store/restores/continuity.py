"""Whether this is still the store that was last worked on.

A restored store looks just like one in which nothing has happened. So workers count *beats* here
as they work, and tell each to a *witness* in Temporal. A store with fewer beats than its witness
has gone back in time.

Asking the witness before each effect would cost a round trip. But no database goes back without
becoming another *incarnation*, and a claim reads that in a statement which it runs anyway. So the
witness is asked only when a worker starts, and when the incarnation has changed.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from sqlalchemy import select, update
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.compiler import SQLCompiler
from sqlalchemy.sql.functions import FunctionElement

from perdure.core.base_record import new_id
from perdure.core.calls import CallRecord
from perdure.core.ledger.pauses import ONCE_OR_QUOTA, Pause
from perdure.store.engine.prepared_statements import Prepared
from perdure.store.ledger import pauses
from perdure.store.schema import calls, continuity, load, workers
from perdure.store.sessions import tombstones
from perdure.store.transaction import Transaction

Claimed = tuple[str, str, int, float]
"""A call's session and id, the version that its claim gave it, and a time just before that."""


class State(StrEnum):
    BEHIND = "behind"
    """Temporal is ahead, and its histories show what the store has lost."""
    BLIND = "blind"
    """Both have gone back, so nothing shows what has happened since."""
    COPY = "copy"
    """The store was made by `perdure backup`, and has not been recovered."""


class _Incarnation(FunctionElement[Any]):
    inherit_cache = True


@compiles(_Incarnation)
def _compile_incarnation(element: _Incarnation, compiler: SQLCompiler, **options: Any) -> str:
    if compiler.dialect.name == "sqlite":  # restoring into an open database raises this number
        return "(SELECT CAST(schema_version AS text) FROM pragma_schema_version)"
    # A failover changes the first of these, a copy the second, and loading a dump the others.
    return (
        "(SELECT concat_ws(' ', extract(epoch FROM pg_postmaster_start_time()), "
        "(SELECT oid FROM pg_database WHERE datname = current_database()), tableoid, xmin) "
        "FROM perdure_identity LIMIT 1)"
    )


FOOTING = (
    _Incarnation(),
    *(select(one).scalar_subquery() for one in continuity.c["state", "noticed_at", "beat"]),
)
"""The columns of a `Footing`, for any statement to add to its own."""
_FOOTING = Prepared(select(*FOOTING))


@dataclass(frozen=True)
class Footing:
    """What a worker must have checked before it enters a tool."""

    incarnation: str = ""
    state: str | None = None
    """Set from when a restore is noticed until all that it has left in doubt is marked."""
    noticed_at: float | None = None
    """When the latest restore was noticed."""
    beat: int = field(default=0, compare=False)


@dataclass(frozen=True)
class Evidence:
    """What is known outside the store of how far it had come."""

    witness: int
    """The last beat that Temporal has, read before the store is."""
    is_temporal_older: bool = False
    beat: int = 0
    """The last beat that this process has counted."""
    is_witness_behind: bool = False
    """Whether Temporal lacks a beat that it has taken from this process."""
    claims: Sequence[Claimed] = ()
    """The claims that this process has committed since that beat."""
    at: float = math.inf
    """When Temporal took its last beat, if it has any."""
    has_lost_work: bool = False
    """Whether a history has work from after that beat, which the store lacks."""


def footing(tx: Transaction) -> Footing:
    return Footing(*_FOOTING.rows(tx.connection)[0])


def row(tx: Transaction) -> Any:
    return tx.execute(select(continuity)).one()


def vouch(tx: Transaction, worker_id: str, known: Evidence) -> str:
    """Judge the store by what a worker knows, and note for its peers that it has."""
    found = _locked(tx, known)
    is_behind = known.has_lost_work or found.beat < max(known.witness, known.beat)
    if is_behind or any(_lacks(tx, claim) for claim in known.claims):
        state = State.BLIND if known.is_witness_behind else State.BEHIND
        declare(tx, state, max(known.witness, known.beat))
    tx.execute(update(workers).where(workers.c.id == worker_id), {"vouched": found.incarnation})
    return found.incarnation


def lacks_word(tx: Transaction, incarnation: str, among: Collection[str] | None) -> bool:
    """Whether some worker has yet to say if this incarnation has all the claims that it made."""
    silent = select(workers.c.id).where(
        workers.c.lost_at.is_(None), ~workers.c.is_blocked, workers.c.vouched != incarnation
    )
    return any(among is None or id in among for id in tx.execute(silent).scalars().all())


def count_beat(tx: Transaction, checked: Footing, known: Evidence) -> int | None:
    """Count a beat. Return None if the store needs a check first, as a beat could hide a loss."""
    found = _locked(tx, known)
    if found != checked or found.beat < max(known.witness, known.beat):
        return None
    _change(tx, beat=found.beat + 1, beat_at=tx.now)
    return found.beat + 1


def note_witnessed(tx: Transaction, beat: int) -> None:
    is_news = (continuity.c.witnessed < beat) & (continuity.c.beat >= beat)
    tx.execute(update(continuity).where(is_news), {"witnessed": beat})


def declare(tx: Transaction, state: State, beat: int = 0) -> None:
    """Stop all effects until the store has caught up, and some until a person lets them go on."""
    found = _locked(tx, Evidence(0))
    if found.state == State.COPY and state is State.BEHIND:
        return
    state = State.BLIND if found.state == State.BLIND else state
    _change(tx, state=state.value, noticed_at=tx.now, beat=max(found.beat, beat))
    reason = (
        "The store was restored, and may lack keys and sums. Compare the ledger with the other "
        "systems' records before you lift this."
    )
    pause = Pause(id=new_id(), tool=ONCE_OR_QUOTA, reason=reason, by="perdure", since=tx.moment)
    pauses.add(tx, pause)


def note_caught_up(tx: Transaction, noticed_at: float | None) -> None:
    """Note that the store has caught up, unless another restore has been noticed meanwhile."""
    if _locked(tx, Evidence(0)).noticed_at == noticed_at:
        _change(tx, state=None)


def note_older(tx: Transaction) -> None:
    _change(tx, is_temporal_older=True)


def note_rebuilt(tx: Transaction) -> None:
    _change(tx, witnessed=0, is_temporal_older=False)


def _locked(tx: Transaction, known: Evidence) -> Footing:
    tx.lock_session("perdure-continuity")
    if known.is_temporal_older:  # the next beat would bring the witness up to date, and hide that
        note_older(tx)
    return footing(tx)


def _lacks(tx: Transaction, claimed: Claimed) -> bool:
    session, id, version, at = claimed
    this = select(calls.c.record).where(calls.c.root_session == session, calls.c.id == id)
    record = tx.execute(this).scalar()
    is_lacking = record is None or load(CallRecord, record).version < version
    return is_lacking and not tombstones.is_erased_since(tx, session, at)


def _change(tx: Transaction, **columns: object) -> None:
    tx.execute(update(continuity), columns)
