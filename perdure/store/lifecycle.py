"""Opening and ending a reply."""

import time
from dataclasses import dataclass

from sqlalchemy import bindparam, insert, select, update

from perdure.contracts import CloseRequest, Steered
from perdure.core import calls
from perdure.core.events import ExceedMaxIters, ReplyEnd, ReplyStart, UserInterrupt
from perdure.core.messages import CallState
from perdure.core.record import Json
from perdure.core.results import INTERRUPTION_MESSAGE, Ending, FinishedReason, Result
from perdure.store import inbox, parcels
from perdure.store.inbox import Contents
from perdure.store.prepared import Prepared
from perdure.store.records import Ancestor, Books, Memory, Superseded
from perdure.store.schema import decode, encode, replies, sessions
from perdure.store.transaction import Ledger, Transaction

_LATEST = select(sessions.c.reply_id).where(sessions.c.id == bindparam("session")).with_for_update()
_SET_LATEST = update(sessions).where(sessions.c.id == bindparam("session"))
_ADD_REPLY = Prepared(insert(replies))
_SET_RESULT = Prepared(update(replies).where(replies.c.id == bindparam("reply")))
_RESULT = Prepared(select(replies.c.result).where(replies.c.id == bindparam("reply")))
_METADATA = Prepared(select(replies.c.metadata).where(replies.c.id == bindparam("reply")))
ORPHANED = Ending(reason=FinishedReason.INTERRUPTED)


@dataclass(frozen=True, kw_only=True)
class Opening:
    reply_id: str
    session: str
    agent: str
    run_id: str
    contents: Contents | str
    """The input, or the parcel that holds it."""
    token_budget: int | None = None
    parent: str | None = None
    refusal: Ending | None = None
    """If set, the reply ends at once, and its input stays out of the transcript."""


@dataclass(frozen=True)
class Closed:
    result: Result
    has_queue: bool


def open_reply(tx: Transaction, opening: Opening) -> Ledger:
    session = opening.session
    tx.lock_session(session)
    if isinstance(opening.contents, str):
        inbox.dequeue(tx, session, opening.reply_id)
    if existing := tx.find_ledger(opening.reply_id):
        existing.check_session(session)
        existing.run_id = opening.run_id
        return existing

    books = Books(token_budget=opening.token_budget, ancestors=_ancestors(tx, opening.parent))
    books.received = inbox.adopt(tx, session, opening.reply_id)
    _take_session(tx, opening, books)
    contents = opening.contents
    if isinstance(parcel := contents, str):
        contents = Contents.model_validate(parcels.get(tx, session, parcel))
        if not opening.refusal:
            parcels.discard(tx, session, parcel)
    assert isinstance(contents, Contents)
    row = {
        "id": opening.reply_id,
        "session_id": session,
        "agent": opening.agent,
        "run_id": opening.run_id,
        "created_at": time.time(),
        "last_offset": 0,
        "pruned": False,
        "books": encode(books.model_dump(exclude_defaults=True)),
        "metadata": encode(contents.metadata),
    }
    _ADD_REPLY.run(tx.connection, [row])
    ledger = tx.ledger(opening.reply_id)
    ledger.emit(ReplyStart(session_id=session, name=opening.agent))
    if opening.refusal or contents.withdrawn:
        close_reply(tx, ledger.id, opening.refusal or ORPHANED)
    else:
        ledger.add_messages(contents.messages)
    return ledger


def keep_trace(tx: Transaction, reply_id: str, trace: str | None) -> None:
    tx.ledger(reply_id).books.trace = trace


def stop(tx: Transaction, reply_id: str, ending: Ending) -> None:
    """Note that the reply is about to end, so that a cancelled attempt can tell why."""
    ledger = tx.ledger(reply_id)
    if ending.reason == FinishedReason.INTERRUPTED and not ledger.books.stopping:
        ledger.emit(UserInterrupt())
    ledger.books.stopping = True


def close(tx: Transaction, request: CloseRequest, interruption_message: str) -> Closed | Steered:
    """End a reply as its own run asks."""
    if steered := unread_steering(tx.ledger(request.reply_id), request):
        return steered
    result = close_reply(tx, request.reply_id, request.ending, interruption_message)
    return Closed(result, has_queue=inbox.next_queued(tx, result.session_id) is not None)


def close_orphan(tx: Transaction, reply_id: str) -> Closed:
    """End a reply whose run is gone."""
    result = close_reply(tx, reply_id, ORPHANED)
    return Closed(result, has_queue=inbox.next_queued(tx, result.session_id) is not None)


def unread_steering(ledger: Ledger, request: CloseRequest) -> Steered | None:
    """A client stores its steering without a signal, so one may follow the reply's last turn.

    Completing would leave that message to the next reply, though its sender was told that this one
    reads it. The reply is therefore left open, and its workflow is told to go on.
    """
    is_unread = ledger.ended_at is None and ledger.books.read < ledger.books.received
    return Steered(received=ledger.books.received) if request.unless_steered and is_unread else None


def close_reply(
    tx: Transaction, reply_id: str, ending: Ending, interruption_message: str | None = None
) -> Result:
    """End a reply and close its open calls, or return how it has already ended.

    `interruption_message` comes from the reply's own run; without it, nobody asked to interrupt.
    """
    ledger = tx.ledger(reply_id)
    if ledger.ended_at is not None and (stored := result_of(tx, reply_id)):
        return stored
    if interruption_message is not None:
        stop(tx, reply_id, ending)
    for call in [] if ledger.books.answered else ledger.calls():
        if call.state != CallState.FINISHED:
            if call.child and tx.find_ledger(call.child.id):
                close_reply(tx, call.child.id, ORPHANED)
            ledger.retract_output(change := calls.close(call))
            ledger.apply(change)
    if ledger.books.read < ledger.books.received:
        inbox.carry_over(tx, ledger.session, ledger.id)
    result = result_for(ledger, ending, interruption_message)
    if ending.reason == FinishedReason.EXCEED_MAX_ITERS:
        ledger.emit(ExceedMaxIters(name=ledger.agent))
    ledger.emit(
        ReplyEnd(session_id=ledger.session, finished_reason=ending.reason, error=ending.error)
    )
    ledger.ended_at = time.time()
    ledger.books.fences, ledger.books.text, ledger.books.output = {}, "", None
    _SET_RESULT.run(tx.connection, [{"reply": reply_id, "result": encode(result.dump())}])
    return result


def result_for(ledger: Ledger, ending: Ending, interruption_message: str | None) -> Result:
    completed = ending.reason == FinishedReason.COMPLETED
    message = INTERRUPTION_MESSAGE if interruption_message is None else interruption_message
    return Result(
        reply_id=ledger.id,
        session_id=ledger.session,
        finished_reason=ending.reason,
        text=ledger.books.text if completed else ending.notice(message),
        stop_reason=ledger.books.stop_reason,
        usage=ledger.books.usage,
        output=ledger.books.output if completed else None,
        error=ending.error,
        error_type=ending.error_type,
        cancelled=ending.cancelled,
    )


def result_of(tx: Transaction, reply_id: str) -> Result | None:
    stored = _RESULT.value(tx.connection, reply=reply_id)
    return Result.model_validate(decode(stored)) if stored else None


def metadata_of(tx: Transaction, reply_id: str) -> Json:
    metadata: Json = decode(_METADATA.value(tx.connection, reply=reply_id))
    return metadata


def _ancestors(tx: Transaction, parent_id: str | None) -> list[Ancestor]:
    if parent_id is None:
        return []
    parent = tx.open_ledger(parent_id)
    this = Ancestor(reply_id=parent.id, session=parent.session, agent=parent.agent)
    return [*parent.books.ancestors, this]


def _take_session(tx: Transaction, opening: Opening, books: Books) -> None:
    """Make this the session's reply. Temporal ran it, so the run before it is closed."""
    latest = {"reply_id": opening.reply_id, "updated_at": time.time()}
    root = books.ancestors[0].session if books.ancestors else None
    memory = encode(Memory().dump())
    if tx.insert_if_new(sessions, id=opening.session, root=root, memory=memory, **latest):
        return
    previous = tx.ledger(tx.execute(_LATEST, {"session": opening.session}).scalar_one())
    if previous.id == opening.reply_id:
        raise Superseded(opening.reply_id)
    if previous.ended_at is None:
        close_reply(tx, previous.id, ORPHANED)
    books.earlier_turns = previous.books.earlier_turns + previous.books.turns
    tx.execute(_SET_LATEST, {"session": opening.session} | latest)
