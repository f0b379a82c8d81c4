"""Moving a tool call on."""

from dataclasses import dataclass
from itertools import dropwhile, takewhile
from typing import Any

from sqlalchemy import select, update

from perdure.core.calls import CallRecord, Change
from perdure.core.messages import CallState, TextBlock, text_of
from perdure.core.permissions import PermissionRule
from perdure.core.record import Json
from perdure.core.results import Result
from perdure.store import lifecycle, parcels
from perdure.store.inbox import Contents
from perdure.store.records import Batch, Entry, ReplyEnded, lost
from perdure.store.schema import calls, decode, encode, entries
from perdure.store.transaction import Ledger, Transaction


@dataclass(frozen=True)
class Situation:
    """What a tool call needs from the store."""

    ledger: Ledger
    metadata: Json
    call: CallRecord
    rules: list[PermissionRule]
    """Those remembered by the session, which its sub-agents share."""


def situation(tx: Transaction, reply_id: str, call_id: str, known_version: int) -> Situation:
    ledger = tx.open_ledger(reply_id)
    if (call := ledger.call(call_id)).version < known_version:
        raise lost(f"what became of call {call_id!r}")
    metadata = lifecycle.metadata_of(tx, reply_id)
    return Situation(ledger, metadata, call, tx.memory(ledger.root_session).rules)


def advance(tx: Transaction, batch: Batch, change: Change) -> CallRecord:
    """Apply a change, unless the call has moved on. Either way, return the call as it is."""
    ledger = tx.open_ledger(batch.reply_id)
    current = ledger.call(change.call.id)
    if current.version != change.call.version - 1:
        return current
    if ledger.books.stopping and change.call.state == CallState.ALLOWED:
        raise ReplyEnded(ledger.id)
    ledger.retract_output(change, batch.token)
    ledger.hold(batch)
    ledger.apply(change)
    if change.call.state != CallState.ALLOWED or change.call.child:
        ledger.release(batch.step)
    return change.call


def delegate(tx: Transaction, batch: Batch, change: Change, task: Contents) -> CallRecord:
    """Like `advance`, and leave the sub-agent its task."""
    if (call := advance(tx, batch, change)).child:
        parcels.put(tx, call.child.id, call.child.id, task.dump())
    return call


def conclude(tx: Transaction, batch: Batch, change: Change, output: Any, text: str) -> CallRecord:
    """Like `advance`, for the call that delivers the reply's typed output."""
    if (call := advance(tx, batch, change)).final:
        books = tx.ledger(batch.reply_id).books
        books.output, books.text = output, text
    return call


def child_result(tx: Transaction, child_id: str, run_closed: bool) -> Result | None:
    """A sub-agent's result. If its run has closed without one, it ends as interrupted."""
    if run_closed and tx.find_ledger(child_id):
        return lifecycle.close_reply(tx, child_id, lifecycle.ORPHANED)
    return lifecycle.result_of(tx, child_id)


def last_text(tx: Transaction, session: str) -> str:
    """The latest stretch of text that a session's agent wrote, if any."""

    def is_text(entry: Entry) -> bool:
        return entry.head.role == "assistant" and isinstance(entry.block, TextBlock)

    def says_nothing(entry: Entry) -> bool:
        return not (is_text(entry) and text_of([entry.block]).strip())

    bodies = select(entries.c.body).where(entries.c.session_id == session)
    with tx.execute(bodies.order_by(entries.c.id.desc())) as rows:
        newest_first = (Entry.model_validate(decode(body)) for (body,) in rows)
        stretch = list(takewhile(is_text, dropwhile(says_nothing, newest_first)))
    return text_of([entry.block for entry in reversed(stretch)])


def keep_late_result(tx: Transaction, root_session: str, call_id: str, text: str) -> None:
    this = update(calls).where(calls.c.root_session == root_session, calls.c.id == call_id)
    tx.execute(this.values(late_result=encode(text)))
