"""Moving a tool call on."""

from dataclasses import dataclass
from itertools import dropwhile, takewhile
from typing import Any

from sqlalchemy import select, update

from perdure.core.calls import CallRecord, Change
from perdure.core.messages import CallState, TextBlock, text_of
from perdure.core.results import Result
from perdure.store import blobs, lifecycle, steering_effects
from perdure.store.documents import Entry, EventBatch, Interrupted, ReplyDetails, SessionState, lost
from perdure.store.message_queue import ReplyInput
from perdure.store.schema import calls, decode, encode, entries
from perdure.store.transaction import StoredReply, Transaction


@dataclass(frozen=True)
class CallInputs:
    """What a tool call needs from the store."""

    reply: StoredReply
    details: ReplyDetails
    call: CallRecord
    state: SessionState
    """That of the root's session, whose remembered rules its sub-agents share."""


def call_inputs(tx: Transaction, reply_id: str, call_id: str, known_version: int) -> CallInputs:
    reply = tx.unended_reply(reply_id)
    if (call := reply.call(call_id)).version < known_version:
        raise lost(f"what became of call {call_id!r}")
    return CallInputs(reply, reply.details(), call, tx.session_state(reply.root_session))


def advance(
    tx: Transaction, batch: EventBatch, change: Change, if_steered: Change | None = None
) -> CallRecord:
    """Apply a change, unless the call has moved on. Either way, return the call as it is.

    Two attempts may both have read a call before either claimed it. If both changes counted, the
    tool would run twice. So a change applies only to the version from which it was made.

    Args:
        if_steered: Takes the place of a sleep or a question if a message has come since the turn
            began. That message was too early to end the wait, and would lie unread behind it.
    """
    reply = tx.unended_reply(batch.reply_id)
    if if_steered and steering_effects.has_come_early(tx, reply):
        change = if_steered
    current = reply.call(change.call.id)
    if current.version != change.call.version - 1:
        return current
    # An attempt may get here after the loop has told its work to stop. A tool entered now would
    # act after the interrupt, so its claim is refused.
    if reply.progress.stopping and change.call.state == CallState.ALLOWED:
        raise Interrupted(reply.id)
    reply.retract_output(change, batch.token)
    reply.take_fence(batch)
    reply.apply(change)
    if change.call.state != CallState.ALLOWED or change.call.child or change.call.wakes_at:
        reply.release(batch.step)
    return change.call


def delegate(tx: Transaction, batch: EventBatch, change: Change, task: ReplyInput) -> CallRecord:
    """Like `advance`, and leave the sub-agent its task."""
    if (call := advance(tx, batch, change)).child:
        blobs.put(tx, call.child.id, call.child.id, task.dump())
    return call


def conclude(
    tx: Transaction, batch: EventBatch, change: Change, output: Any, text: str
) -> CallRecord:
    """Like `advance`, for the call that delivers the reply's typed output."""
    if (call := advance(tx, batch, change)).final:
        progress = tx.reply(batch.reply_id).progress
        progress.output, progress.text = output, text
    return call


def child_result(tx: Transaction, child_id: str, run_closed: bool) -> Result | None:
    """A sub-agent's result. If its run has closed without one, it ends as interrupted."""
    if run_closed and tx.find_reply(child_id):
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
