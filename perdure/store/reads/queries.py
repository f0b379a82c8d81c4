"""What clients read."""

from collections.abc import Collection, Iterable, Iterator
from datetime import UTC, datetime

from sqlalchemy import func, select

from perdure.contracts.public import Status
from perdure.contracts.snapshot import Snapshot
from perdure.core.base_record import Json
from perdure.core.calls import CallRecord
from perdure.core.events import EVENT, Event
from perdure.core.messages import Msg, ToolCallBlock
from perdure.core.records.session_records import CallAudit, Context
from perdure.core.status import finished_turns
from perdure.core.turns.draft import Draft
from perdure.store.documents import Entry, ReplyDetails
from perdure.store.reads import call_lists, listings
from perdure.store.reads.filters import IS_WAITING
from perdure.store.replies import judge_signals, message_queue
from perdure.store.replies.lifecycle import result_of
from perdure.store.schema import calls, decode, events, replies
from perdure.store.sessions import effects, transcripts
from perdure.store.transaction import StoredReply, Transaction

find_reply, latest_reply = Transaction.find_reply, Transaction.latest_reply


def reply_and_details(tx: Transaction, reply_id: str) -> tuple[StoredReply, ReplyDetails]:
    return (reply := tx.reply(reply_id)), reply.details()


def locate(tx: Transaction, session: str, reply_id: str) -> tuple[StoredReply | None, bool]:
    """A reply if it has opened, and otherwise whether it is queued."""
    reply = tx.find_reply(reply_id)
    return reply, reply is None and message_queue.is_queued(tx, session, reply_id)


def history(tx: Transaction, session: str, limit: int | None = None, offset: int = 0) -> list[Msg]:
    """Entries stay plain data until the page is known, which makes those before it cheap."""
    end = None if limit is None else offset + limit
    page = _whole_replies(_stream_messages(tx, session), end)[offset:end]
    return _completed(tx, session, list(map(_message_of, page)))


def latest_messages(tx: Transaction, session: str, blocks: int) -> list[Msg]:
    return group(map(_entry, transcripts.latest(tx, session, blocks)), [])


def stored_events(
    tx: Transaction, session: str, reply_id: str, before: int | None, limit: int
) -> list[Event] | None:
    if (reply := tx.find_reply(reply_id)) is None or reply.session != session:
        return None
    last = reply.last_offset if before is None else min(before - 1, reply.last_offset)
    these = select(events.c.body).where(
        events.c.reply_id == reply_id, events.c.position.between(last - limit + 1, last)
    )
    bodies = tx.execute(these.order_by(events.c.position)).scalars()
    return [EVENT.validate_python(decode(body)) for body in bodies]


def context(tx: Transaction, session: str) -> Context:
    if listings.find_session(tx, session) is None:
        return Context(messages=[])
    state = tx.session_state(session)
    messages = group(
        (_entry(body) for _, body in transcripts.read(tx, session, state.context_after)), []
    )
    return Context(summary=state.summary, messages=_completed(tx, session, messages))


def snapshot(tx: Transaction, session: str) -> Snapshot | None:
    if (info := listings.find_session(tx, session)) is None:
        return None
    reply, draft = tx.latest_reply(session), None
    if reply and reply.ended_at is None:
        draft = Draft()
        logged = select(events.c.body).where(events.c.reply_id == reply.id)
        for body in tx.execute(logged.order_by(events.c.position)).scalars():
            draft.add(EVENT.validate_python(decode(body)))
    split = list(_stream_messages(tx, session))
    transcript = whole = _completed(tx, session, list(map(_message_of, split)))
    if len(joined := _whole_replies(split)) < len(split):
        whole = _completed(tx, session, list(map(_message_of, joined)))
    return Snapshot(
        session=info,
        history=list(whole),
        transcript=transcript,
        draft=draft,
        pending=call_lists.pending(tx, {"session": session}),
        unread=message_queue.unread(tx, session),
        offset=reply.last_offset if reply else 0,
        dropped=effects.dropped(tx, session),
    )


def group(entries: Iterable[Entry], messages: list[Msg]) -> list[Msg]:
    """Add entries to `messages` in place, and return that."""
    for entry in entries:
        head, last = entry.head, messages[-1] if messages else None
        # A sender chooses a message's id, and may choose that of the reply which follows it.
        if entry.opens or last is None or last.id != head.id or last.role != head.role:
            messages.append(head.but(content=[entry.block]))
        else:
            messages[-1].content.append(entry.block)
    return messages


def count_waiting(tx: Transaction) -> tuple[int, float | None]:
    """How many calls wait for an answer, and since when the oldest has."""
    these = select(func.count(), func.min(calls.c.waiting_since)).where(IS_WAITING)
    count, since = tx.execute(these).one()
    return count, since


def sub_agents_of(tx: Transaction, reply_id: str) -> dict[str, bool]:
    """The sessions of the sub-agents of a reply's latest turn, and whether each has opened."""
    reply = tx.find_reply(reply_id)
    children = [call.child.id for call in (reply.calls() if reply else ()) if call.child]
    return {id: tx.find_reply(id) is not None for id in children}


def status(tx: Transaction, reply_id: str) -> Status | None:
    if (reply := tx.find_reply(reply_id)) is None:
        return None
    progress, result = reply.progress, result_of(tx, reply_id)
    return Status(
        reply_id=reply_id,
        status=listings.status_of(tx, reply),
        cur_iter=finished_turns(progress.turns, reply.calls(), answered=progress.answered),
        pending=[] if result else call_lists.pending(tx, {"session": reply.session}),
        refusals=progress.refusals,
        finished_reason=result and result.finished_reason,
        offset=reply.last_offset,
        **listings.suspensions(tx, [reply]).get(reply_id, {}),
    )


def status_and_unjudged(
    tx: Transaction, reply_id: str, answer_ids: Collection[str]
) -> tuple[Status | None, set[str]]:
    """Read together, so that the status reflects every answer that is not returned."""
    unjudged = {id for id in answer_ids if not judge_signals.find_outcome(tx, reply_id, id)}
    return status(tx, reply_id), unjudged


def audit(tx: Transaction, session: str) -> list[CallAudit]:
    every = (
        select(calls.c.record, calls.c.reply_id, calls.c.late_result, calls.c.answered_by)
        .join_from(calls, replies, replies.c.id == calls.c.reply_id)
        .where(calls.c.root_session == session)
        .order_by(replies.c.created_at, calls.c.turn, calls.c.position)
    )
    return [
        CallAudit.of(
            CallRecord.model_validate(decode(record)),
            reply_id=reply_id,
            late_result=late and decode(late),
            answered_by=role,
        )
        for record, reply_id, late, role in tx.execute(every)
    ]


def _stream_messages(tx: Transaction, session: str) -> Iterator[list[Json]]:
    """The entries of each message, as `group` has them. It reads no further than its caller."""
    last = None
    message: list[Json] = []
    for body in (decode(text) for _, text in transcripts.read(tx, session)):
        key = body["head"]["id"], body["head"]["role"]
        if message and (body.get("opens") or key != last):
            yield message
            message = []
        message.append(body)
        last = key
    if message:
        yield message


def _whole_replies(split: Iterable[list[Json]], enough: int | None = None) -> list[list[Json]]:
    """A steering message splits a reply in the transcript, but a reply is one message."""
    messages: list[list[Json]] = []
    answer: list[Json] = []
    for bodies in split:
        if (head := bodies[0]["head"])["role"] != "assistant":
            messages.append(bodies)
        elif answer and answer[0]["head"]["id"] == head["id"]:
            answer += bodies
        elif enough is not None and len(messages) >= enough:
            break
        else:
            messages.append(answer := list(bodies))
    return messages


def _entry(body: str) -> Entry:
    return Entry.model_validate(decode(body))


def _message_of(bodies: list[Json]) -> Msg:
    return Msg.model_validate(bodies[0]["head"] | {"content": [body["block"] for body in bodies]})


def _completed(tx: Transaction, session: str, messages: list[Msg]) -> list[Msg]:
    """With what only the replies' own rows know."""
    holders = [part.session for part in transcripts.parts(tx, session)]
    ids = select(replies.c.id).where(replies.c.session_id.in_(holders))
    stored = tx.replies(set(tx.execute(ids).scalars()) & {message.id for message in messages})
    return [
        _complete(m, stored[m.id]) if m.role == "assistant" and m.id in stored else m
        for m in messages
    ]


def _complete(message: Msg, reply: StoredReply) -> Msg:
    if reply.ended_at is not None:
        finished_at = datetime.fromtimestamp(reply.ended_at, UTC)
        return message.but(usage=reply.progress.usage, finished_at=finished_at)
    live = {call.id: call.block() for call in reply.calls()}
    content = [
        live[block.id].but(extras=block.extras)
        if isinstance(block, ToolCallBlock) and block.id in live
        else block
        for block in message.content
    ]
    return message.but(usage=reply.progress.usage, content=content)
