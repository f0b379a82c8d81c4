"""Ending the replies that a restored store is behind on, with their effects in doubt.

Such a reply cannot go on. Its model would be asked again, and might make again, under new ids, the
calls that the store has lost. One that the store lacks altogether is entered as ended, so that
neither its batch, its schedule, its queue nor its sender starts it again.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from sqlalchemy import select, update

from perdure.core import calls as life
from perdure.core.base_record import Json, digest
from perdure.core.calls import CallRecord, Change
from perdure.core.errors import DamagedValue, InputRefused
from perdure.core.inputs import read_messages
from perdure.core.messages import ResultState
from perdure.core.records.limits import Limits
from perdure.core.records.results import Ending, FinishedReason
from perdure.core.records.session_details import SessionDetails, read_details
from perdure.core.safety import doubts, restores
from perdure.core.safety.restores import Repair, Trail
from perdure.core.state import CallOutline
from perdure.core.waits import WaitKind
from perdure.store.engine.prepared_statements import IsAmong
from perdure.store.jobs import batch_items, schedules
from perdure.store.jobs.batch_items import State
from perdure.store.replies import lifecycle, message_queue, turns
from perdure.store.replies.message_queue import ReplyInput
from perdure.store.schema import batch_items as items
from perdure.store.schema import batches, calls, decode, load, replies
from perdure.store.sessions import blobs, forks, tombstones
from perdure.store.transaction import StoredReply, Transaction

_ENDING = Ending(reason=FinishedReason.ERROR, error=restores.ENDING, error_type="StoreError")


@dataclass(frozen=True)
class Case:
    """A root reply, and what Temporal has of it and of its sub-agents."""

    session: str
    reply_id: str
    trails: Sequence[Trail]
    is_blind: bool = False
    since: float = 0
    """The store lacks nothing from before this time."""
    start: Json | None = None
    """The workflow's input, if the reply has not opened."""

    @property
    def own(self) -> list[Trail]:
        return [trail for trail in self.trails if trail.reply_id == self.reply_id]


@dataclass(frozen=True)
class _Loss:
    stored: list[tuple[str, CallRecord]]
    """The stored calls that may have run, each with the id of its reply."""
    lacking: list[CallOutline]


def describe(tx: Transaction, case: Case) -> Repair | None:
    """What `end` would do."""
    return _repair(case, loss) if (loss := _loss(tx, case)) else None


def end(tx: Transaction, case: Case) -> Repair | None:
    tx.lock_session(case.session)
    if (loss := _loss(tx, case)) is None:
        return None
    reply = tx.find_reply(case.reply_id) or _enter(tx, case)
    for reply_id, call in loss.stored:
        # A call that was closed as not run has a result in the transcript, which must stay alone.
        change = _in_doubt(tx, call)
        tx.reply(reply_id).apply(replace(change, result=None) if call.result else change)
    if reply.ended_at is None:
        message_queue.absorb(tx, reply)  # or what it may have acted on would start another reply
        reply.progress.read = reply.progress.received
        lifecycle.close_reply(tx, reply.id, _ENDING)
    is_latest = tx.session_column(reply.session, "reply_id") == reply.id
    for position, seen in enumerate(loss.lacking):
        is_taken = turns.is_call_id_taken(tx, reply.session, seen.id)
        call = restores.as_record(seen, _other_id(case, seen) if is_taken else seen.id)
        reply.add_calls(reply.progress.turns, [call], position)
        reply.add_blocks([call.block()] if is_latest else [])
        change = _in_doubt(tx, call)
        reply.apply(change if is_latest else replace(change, result=None))
    return _repair(case, loss)


def is_proof_of_loss(tx: Transaction, trail: Trail) -> bool:
    """Whether the history of a root reply has a turn or a call that the store should have too."""
    with suppress(DamagedValue):  # a damaged reply harms only its own session
        reply, began = tx.find_reply(trail.reply_id), trail.started_at - restores.CLOCK_MARGIN
        is_kept = not reply.ended_at if reply else trail.start.get("store") is not None
        if trail.is_root and is_kept and not tombstones.is_erased_since(tx, trail.session, began):
            stored = _stored_calls(tx, Case(trail.session, trail.reply_id, [trail]))
            turns = {reply.id: reply.progress.turns} if reply else {}
            return restores.is_ahead([trail], turns, [call for _, call in stored])
    return False


def has_ended(tx: Transaction, reply_id: str) -> bool:
    """Whether the reply was ended by `end`, after a restore."""
    result = lifecycle.result_of(tx, reply_id)
    return result is not None and result.error == restores.ENDING


def fail_items(tx: Transaction, batch_id: str, sessions: Sequence[str]) -> None:
    """Fail the items that have no open reply, when nothing shows which of them have run."""
    batch_items.lock(tx, batch_id)
    is_open = replies.c.ended_at.is_(None) & (replies.c.session_id == items.c.session_id)
    unfinished = batch_items.in_state(batch_id, *batch_items.UNENDED)
    unfinished &= IsAmong.these(items.c.session_id, sessions)
    these = update(items).where(unfinished, ~select(replies.c.id).where(is_open).exists())
    tx.execute(these.values(state=State.FAILED, must_stop=False))


def skip_firings(tx: Transaction, schedule_id: str) -> None:
    if info := schedules.locked(tx, schedule_id):
        schedules.keep(tx, info, schedules.ensure_log(tx, info).but(lost_until=tx.moment))


def _loss(tx: Transaction, case: Case) -> _Loss | None:
    """None if the reply stands as the store has it."""
    root = tx.find_reply(case.reply_id)
    if root and (root.session != case.session or (root.ended_at or case.since) < case.since):
        return None
    stored = _stored_calls(tx, case)
    stored_ids = {call.id for _, call in stored}
    tree = tx.peek_replies({trail.reply_id for trail in case.trails})
    stored_turns = {reply.id: reply.progress.turns for reply in tree}
    seen = restores.seen_calls(case.trails, stored_turns)
    is_whole = bool(case.own) and not (case.is_blind or any(t.is_opaque for t in case.trails))
    is_ahead = restores.is_ahead(case.trails, stored_turns, [call for _, call in stored])
    has_ended = bool(root and root.ended_at)

    def is_unsure(call: CallRecord) -> bool:
        if not call.result:
            return True
        # A reader may have found the run closed, and ended the reply, before anyone noticed.
        was_closed = call.result == ResultState.INTERRUPTED and not call.outcome_unknown
        ran = seen.get(call.id)
        return bool(has_ended and was_closed and ran and ran.result != ResultState.INTERRUPTED)

    loss = _Loss(
        [
            (reply_id, call)
            for reply_id, call in stored
            if is_unsure(call) and restores.may_have_run(call, seen.get(call.id), is_whole=is_whole)
        ],
        [
            call
            for call in seen.values()
            if stored_ids.isdisjoint([call.id, _other_id(case, call)])
            and restores.may_have_run(None, call, is_whole=is_whole)
        ],
    )
    if root is None:
        return loss if not is_whole or any(trail.has_opened for trail in case.own) else None
    if has_ended:
        return loss if (loss.stored or loss.lacking) and not root.progress.undoings else None
    if case.is_blind:
        return loss if is_ahead or not _sleeps_on([call for _, call in stored], tx.now) else None
    is_running = any(trail.is_open for trail in case.own)
    return loss if is_ahead or not (is_whole and is_running) else None


def _stored_calls(tx: Transaction, case: Case) -> list[tuple[str, CallRecord]]:
    rows = select(calls.c.reply_id, calls.c.record).where(
        calls.c.root_session == case.session, calls.c.root_reply == case.reply_id
    )
    return [(reply_id, load(CallRecord, record)) for reply_id, record in tx.execute(rows).all()]


def _sleeps_on(stored: Sequence[CallRecord], now: float) -> bool:
    """Whether all that a reply waits for is a time that has yet to come."""
    waits = [call.wait for call in stored if call.wait]
    is_running = any(call.can_advance and call.version and not call.child for call in stored)
    are_sleeps = all(wait.kind is WaitKind.SLEEP and (wait.until or 0) > now for wait in waits)
    return bool(waits) and are_sleeps and not is_running


def _enter(tx: Transaction, case: Case) -> StoredReply:
    start = case.start or next((trail.start for trail in case.own if "input" in trail.start), {})
    start = start or case.own[0].start
    limits, details, messages = Limits(), SessionDetails(), []
    its_batch = select(batches).join_from(items, batches, items.c.batch_id == batches.c.id)
    if batch := tx.execute(its_batch.where(items.c.session_id == case.session)).first():
        details = SessionDetails(owner=batch.owner, labels=decode(batch.labels))
    with suppress(InputRefused):  # a bare client may have sent anything
        if not (batch or tx.session_column(case.session, "memory")):
            details = read_details(limits, start.get("owner"), start.get("labels"))
        messages = read_messages(start.get("input"), limits)
    blob = start.get("parcel")
    has_blob = isinstance(blob, str) and blobs.find(tx, case.session, blob) is not None
    forks.set_apart(tx, case.session)
    opening = lifecycle.Opening(
        reply_id=case.reply_id,
        session=case.session,
        agent=str(start.get("agent", "unknown"))[:80],
        run_id=case.own[-1].first_run_id if case.own else case.reply_id,
        reply_input=str(blob) if has_blob else ReplyInput(messages=messages, metadata={}),
        details=details,
    )
    return lifecycle.open_reply(tx, opening)


def _in_doubt(tx: Transaction, call: CallRecord) -> Change:
    return doubts.mark_outcome_unknown(life.let_through(call, tx.now), restores.RESTORED, None)


def _other_id(case: Case, call: CallOutline) -> str:
    """Make an id for a lost call whose own id a later reply of its session has taken."""
    return f"lost_{digest([case.reply_id, call.id])[:16]}"


def _repair(case: Case, loss: _Loss) -> Repair:
    tools = (*(call.name for _, call in loss.stored), *(call.name for call in loss.lacking))
    detail = f"Reply {case.reply_id} may have gone further than the store knows."
    return Repair(action="end", kind="reply", id=case.session, detail=detail, in_doubt=tools)
