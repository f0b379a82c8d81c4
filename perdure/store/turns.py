"""Model turns and compressions."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from sqlalchemy import bindparam, insert, select

from perdure.core.calls import CallRecord
from perdure.core.events import ContextCompressed
from perdure.core.messages import Block, Msg, Usage
from perdure.core.profile import ModelProfile, Overflow
from perdure.core.record import Json, new_id
from perdure.core.results import StopReason
from perdure.core.state import Reasoned
from perdure.store import inbox
from perdure.store.lifecycle import metadata_of
from perdure.store.prepared import Prepared
from perdure.store.records import Batch, Entry, Memory, lost
from perdure.store.schema import calls, decode, encode, entries
from perdure.store.transaction import Ledger, Transaction

TURN = "turn"
_ENTRIES = Prepared(
    select(entries.c.id, entries.c.body)
    .where(entries.c.session_id == bindparam("session"), entries.c.id > bindparam("after"))
    .order_by(entries.c.id)
)
_IS_TAKEN = Prepared(
    select(calls.c.id).where(
        calls.c.root_session == bindparam("session"), calls.c.id == bindparam("call")
    )
)
_ADD_CALLS = Prepared(insert(calls))


@dataclass(frozen=True)
class Briefing:
    """What a model call needs from the store."""

    ledger: Ledger
    metadata: Json
    memory: Memory
    entries: list[tuple[int, Entry]]
    """The context, less what the caller has cached."""


@dataclass(frozen=True, kw_only=True)
class FinishedTurn:
    blocks: Sequence[Block]
    calls: Sequence[CallRecord]
    usage: Usage
    answered: bool
    read: int = 0
    """How many steering messages had been received when it began."""
    text: str = ""
    output: Any = None
    stop_reason: StopReason | None = None
    feedback: Sequence[Msg] = field(default_factory=tuple)
    learned: Mapping[str, ModelProfile] = field(default_factory=dict)
    follows_failure: bool = False


@dataclass(frozen=True, kw_only=True)
class Compression:
    cause: str
    summary: str
    last_dropped: int | None
    """None if only the summary was made shorter."""
    usage: Usage
    learned: Mapping[str, ModelProfile]
    event: ContextCompressed


def begin(
    tx: Transaction, batch: Batch, turn: int, cached: tuple[str, int] | None
) -> Reasoned | Briefing:
    """Take over a turn, unless it is stored already or there are no tokens left for it.

    `cached` is the epoch and the last entry of the caller's copy of the context.
    """
    ledger = tx.open_ledger(batch.reply_id)
    if ledger.books.turns > turn:
        return _stored(ledger, turn)
    if ledger.books.turns < turn:
        raise lost(f"turn {turn} of reply {ledger.id!r}")
    for books in (relative.books for relative in ledger.lineage()):
        if books.token_budget is not None and books.usage.total_tokens >= books.token_budget:
            return Reasoned(declined="budget_spent")
    ledger.hold(batch)
    inbox.absorb(tx, ledger)
    tx.flush_entries()
    memory = tx.memory(ledger.session)
    after = cached[1] if cached and cached[0] == memory.epoch else memory.context_after
    new = read_entries(tx, ledger.session, after)
    return Briefing(ledger, metadata_of(tx, ledger.id), memory, new)


def commit(tx: Transaction, batch: Batch, turn: int, finished: FinishedTurn) -> Reasoned:
    ledger = tx.open_ledger(batch.reply_id)
    books = ledger.books
    if books.turns > turn:
        return _stored(ledger, turn)
    ledger.write(batch)
    ledger.release(TURN)
    ledger.add_blocks(finished.blocks)
    ledger.add_messages(finished.feedback)
    if finished.calls:
        where = {"root_session": ledger.root_session, "root_reply": ledger.root_reply}
        where |= {"reply_id": ledger.id}
        rows = [
            where | {"id": call.id, "turn": turn, "position": at, "record": encode(call.compact())}
            for at, call in enumerate(finished.calls)
        ]
        _ADD_CALLS.run(tx.connection, rows)
    _spend(ledger, finished.usage)
    books.turns, books.read, books.compressions = turn + 1, finished.read, []
    books.answered, books.text, books.output = finished.answered, finished.text, finished.output
    books.stop_reason, books.overflow = finished.stop_reason, None
    if finished.learned or finished.follows_failure:
        memory = tx.memory(ledger.session)
        models = {**memory.models, **finished.learned}
        tx.remember(ledger.session, memory.but(models=models, failed_reply=None))
    return Reasoned(
        calls=tuple(call.outline() for call in finished.calls),
        answered=books.answered,
        received=books.received,
        read=books.read,
    )


def fail(tx: Transaction, batch: Batch, overflow: Overflow | None) -> None:
    """Write a failed attempt's last events, and what a compression needs to know of it."""
    ledger = tx.open_ledger(batch.reply_id)
    ledger.write(batch)
    ledger.books.overflow = overflow or ledger.books.overflow
    if (memory := tx.memory(ledger.session)).failed_reply is None:
        tx.remember(ledger.session, memory.but(failed_reply=ledger.id))


def commit_compression(tx: Transaction, batch: Batch, compression: Compression) -> None:
    ledger = tx.open_ledger(batch.reply_id)
    if compression.cause in ledger.books.compressions:
        return
    ledger.write(batch)
    ledger.emit(compression.event)
    ledger.books.compressions.append(compression.cause)
    _spend(ledger, compression.usage)
    memory = tx.memory(ledger.session)
    models = {**memory.models, **compression.learned}
    compressed = memory.but(
        summary=compression.summary,
        context_after=compression.last_dropped or memory.context_after,
        epoch=new_id(),
        # What providers reported was about the part that is now gone.
        models={key: profile.but(undercount=None) for key, profile in models.items()},
    )
    tx.remember(ledger.session, compressed)


def is_call_id_taken(tx: Transaction, session: str, call_id: str) -> bool:
    return bool(_IS_TAKEN.rows(tx.connection, session=session, call=call_id))


def read_entries(tx: Transaction, session: str, after: int) -> list[tuple[int, Entry]]:
    rows = _ENTRIES.rows(tx.connection, session=session, after=after)
    return [(id, Entry.model_validate(decode(body))) for id, body in rows]


def _spend(ledger: Ledger, usage: Usage) -> None:
    for relative in ledger.lineage():
        relative.books.usage += usage


def _stored(ledger: Ledger, turn: int) -> Reasoned:
    """A turn as it was when committed.

    After a reset its calls may have moved on. The workflow learns that by acting on them, and
    holds their answers meanwhile; told here, it would miss an answer that overtook this outcome.
    """
    books = ledger.books
    is_latest = turn == books.turns - 1
    return Reasoned(
        calls=tuple(call.as_proposed() for call in ledger.calls(turn)),
        answered=books.answered and is_latest,
        received=books.received,
        read=books.read if is_latest else 0,
    )
