"""Making a session from part of another's transcript, or from none: fork, rewind and import."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

from sqlalchemy import delete, insert, select, update

from perdure.core.base_record import Json, new_id
from perdure.core.effects import Effect, effects_of
from perdure.core.errors import InputRefused, NotFound, SessionBusy
from perdure.core.messages import Msg, ResultState, ToolCallBlock, ToolResultBlock
from perdure.core.results import FinishedReason
from perdure.core.session_details import SessionDetails
from perdure.core.session_records import SessionInfo
from perdure.core.transcript_cuts import EntryOutline, call_ids, count_turns, find_cut, reply_at
from perdure.store import blobs, checkpoints, effects, listings, message_queue, sessions
from perdure.store.documents import Checkpoint, Cut, Origin, SessionState
from perdure.store.prepared_statements import Prepared
from perdure.store.schema import decode, encode, entries, replies
from perdure.store.transaction import StoredReply, Transaction

_ADD_ENTRIES = Prepared(insert(entries).inline())


@dataclass(frozen=True)
class _Source:
    """A session that is about to be cut, read under its lock."""

    info: SessionInfo
    state: SessionState
    latest: StoredReply | None
    ids: list[int]
    bodies: list[Json]
    outlines: list[EntryOutline]
    checkpoints: dict[int, Checkpoint]
    effects: list[Effect]
    approved: set[str]
    """The calls that someone approved, or under which someone did."""
    holders: dict[str, str]
    """For each call of a sub-agent, the session's own call that it came under."""


def fork(tx: Transaction, session: str, before: str | None, to: str) -> SessionInfo:
    source = _read(tx, session)
    cut = len(source.ids) if before is None else _cut_before(source, before)
    if (latest := source.latest) and latest.ended_at is None:
        inside = find_cut(source.outlines, latest.id)
        if before is None or (inside is not None and cut >= inside):
            raise SessionBusy(
                f"Session {session!r} cannot be forked inside its open reply. Wait for it or "
                "interrupt it, or fork before its input."
            )
    return _copy(tx, source, cut, to, hidden=False)


def rewind(tx: Transaction, session: str, before: str) -> SessionInfo:
    """Returns the session that keeps the whole transcript as it was."""
    source = _read(tx, session)
    cut = _cut_before(source, before)
    _check_idle(tx, source)
    return _drop(tx, source, cut)


def drop_last_reply(tx: Transaction, session: str, successor: str | None) -> None:
    """Drop what the last reply produced, and keep all that it was told, steering included.

    The same request may come again, before or after its `successor` has opened.
    """
    source = _read(tx, session)
    if successor and (existing := tx.find_reply(successor)):
        existing.check_session(session)
        return
    _check_idle(tx, source)
    if (cut := _before_last_reply(source)) is None:
        return
    _drop(tx, source, cut)
    _add_entries(tx, session, [body for body in source.bodies[cut:] if _is_steering(body["head"])])
    state = tx.session_state(session)
    assert state.cut is not None
    tx.save_session_state(session, state.but(cut=state.cut.but(is_for_regenerate=True)))


def agent_to_regenerate(tx: Transaction, session: str) -> str:
    """The one that began the last reply, which may have been handed to another since."""
    source = _read(tx, session) if _root(tx, session).handoffs else None
    if source and (cut := _before_last_reply(source)) is not None:
        return _cut_at(tx, source, cut).origin.agent
    return what_to_start(tx, session)[0].agent


def import_history(
    tx: Transaction,
    session: str,
    messages: Sequence[Msg],
    details: SessionDetails,
    agent: str | None,
) -> SessionInfo:
    tx.lock_session(session)
    _create(tx, session, details, agent=agent, memory=encode(SessionState(cut=Cut()).dump()))
    tx.add_messages(session, messages)
    tx.flush_entries()
    # Nobody knows which of these calls were read-only, so each counts as an effect.
    blocks = [block for message in messages for block in message.content]
    states = {block.id: block.state for block in blocks if isinstance(block, ToolResultBlock)}
    done = [
        Effect.of(call.name, call.input, call.id, is_certain=states[call.id] == ResultState.SUCCESS)
        for call in blocks
        if isinstance(call, ToolCallBlock) and states[call.id] != ResultState.DENIED
    ]
    effects.replace(tx, session, done)
    return listings.session(tx, session)


def what_to_start(tx: Transaction, session: str) -> tuple[Origin, bool]:
    """What a session goes on with, and whether its transcript ends with a completed reply."""
    info = _root(tx, session)
    if cut := tx.session_state(session).cut:
        return cut.origin.but(agent=cut.origin.agent or info.agent), False
    origin = _origin_of(tx, session, info.reply_id) or Origin(agent=info.agent)
    return origin, info.finished_reason == FinishedReason.COMPLETED


def _is_steering(head: Json) -> bool:
    """Of the user's messages within a reply, the others are Perdure's advice to the model."""
    return bool(head["role"] == "user" and head["name"] != "perdure")


def _origin_of(tx: Transaction, session: str, reply_id: str) -> Origin | None:
    for reply in tx.peek_replies([reply_id]):
        if reply.session == session:
            return Origin(agent=reply.agent, metadata=reply.details().metadata)
    copied = blobs.find(tx, session, f"origin-{reply_id}")
    return Origin.model_validate(copied) if copied else None


def _root(tx: Transaction, session: str) -> SessionInfo:
    if (info := listings.find_session(tx, session)) is None:
        raise NotFound(f"There is no session {session!r}. `perdure sessions` lists them.")
    if info.root:
        raise InputRefused(f"That is a sub-agent's. Use session {info.root!r}.", code="sub_agent")
    return info


def _read(tx: Transaction, session: str) -> _Source:
    tx.lock_session(session)
    latest = tx.latest_reply(session)
    info = _root(tx, session)
    these = select(entries.c.id, entries.c.body).where(entries.c.session_id == session)
    rows = tx.execute(these.order_by(entries.c.id)).all()
    # They are only copied, so they are left as plain data, which is several times as quick.
    bodies = [decode(row.body) for row in rows]
    made = list(effects.own_calls(tx, session))
    return _Source(
        info=info,
        state=tx.session_state(session),
        latest=latest,
        ids=[row.id for row in rows],
        bodies=bodies,
        outlines=[
            EntryOutline(b["head"]["id"], b["head"]["role"], b["block"]["type"], b["block"]["id"])
            for b in bodies
        ],
        checkpoints=checkpoints.read(tx, session),
        effects=[*effects.read(tx, session), *(e for one in made for e in effects_of(*one))],
        approved={under for call, under in made if call.was_approved},
        holders={call.id: under for call, under in made},
    )


def _cut_before(source: _Source, before: str) -> int:
    if (cut := find_cut(source.outlines, source.holders.get(before, before))) is None:
        raise InputRefused(
            f"Session {source.info.id!r} has no message or call {before!r}. "
            "Its history has their ids.",
            code="no_such_message",
        )
    return cut


def _before_last_reply(source: _Source) -> int | None:
    earlier_cut, last = source.state.cut, source.outlines[-1:]
    if source.latest and not earlier_cut:
        return find_cut(source.outlines, source.latest.id)
    if last and last[0].role == "assistant" and not (earlier_cut and earlier_cut.is_for_regenerate):
        return find_cut(source.outlines, last[0].message_id)
    return None


def _check_idle(tx: Transaction, source: _Source) -> None:
    session = source.info.id
    if source.info.status != "ended" or message_queue.next_queued(tx, session):
        raise sessions.busy(session)


def _create(tx: Transaction, session: str, details: SessionDetails, **columns: object) -> None:
    has_queue = message_queue.next_queued(tx, session) is not None
    if has_queue or not sessions.create(tx, session, details, **columns):
        raise InputRefused(
            f"There is a session {session!r} already. Choose an id that is new.",
            code="session_exists",
        )


def _copy(tx: Transaction, source: _Source, cut: int, to: str, *, hidden: bool) -> SessionInfo:
    info = source.info
    inherited = {"host": info.host, "handoffs": encode(info.handoffs) if info.handoffs else None}
    _create(tx, to, info, agent=info.agent or None, forked_from=info.id, hidden=hidden, **inherited)
    _add_entries(tx, to, _with_endings(tx, source, cut))
    ids = select(entries.c.id).where(entries.c.session_id == to).order_by(entries.c.id)
    _keep(tx, source, cut, to, dict(zip(source.ids, tx.execute(ids).scalars(), strict=False)))
    blobs.copy(tx, info.id, to, ("offload-", "origin-"))
    _copy_origins(tx, source, cut, to)
    return listings.session(tx, to)


def _copy_origins(tx: Transaction, source: _Source, cut: int, to: str) -> None:
    """A fork has no rows for the replies that it copies, and may yet regenerate any of them."""
    copied = {entry.message_id for entry in source.outlines[:cut]}
    own = select(*replies.c["id", "agent", "metadata"]).where(
        replies.c.session_id == source.info.id
    )
    for id, agent, metadata in tx.execute(own).all():
        if id in copied:
            blobs.put(tx, to, f"origin-{id}", {"agent": agent, "metadata": decode(metadata)})


def _drop(tx: Transaction, source: _Source, cut: int) -> SessionInfo:
    """The dropped replies keep their rows, so that their calls stay on record."""
    session = source.info.id
    whole = _copy(tx, source, len(source.ids), new_id(), hidden=True)
    dropped = (entries.c.session_id == session) & (entries.c.id >= source.ids[cut])
    tx.execute(delete(entries).where(dropped))
    _keep(tx, source, cut, session, {id: id for id in source.ids[:cut]})
    kept = {entry.message_id for entry in source.outlines[:cut] if entry.role == "assistant"}
    own = select(replies.c.id, replies.c.created_at).where(replies.c.session_id == session)
    earlier = [row for row in tx.execute(own.order_by(replies.c.created_at)) if row.id in kept]
    reply_id, created_at = earlier[-1] if earlier else (None, 0)
    later = (replies.c.session_id == session) & (replies.c.created_at > created_at)
    tx.execute(update(replies).where(later).values(rewound=True))
    sessions.touch(tx, session, time.time(), reply_id=reply_id, rewinds=source.info.rewinds + 1)
    return whole


def _keep(tx: Transaction, source: _Source, cut: int, to: str, ids: Mapping[int, int]) -> None:
    """Give a session all that goes with the first `cut` entries, which it has under new `ids`."""

    def moved(checkpoint: Checkpoint) -> Checkpoint:
        if checkpoint.context_after in ids:
            return checkpoint.but(context_after=ids[checkpoint.context_after])
        # There is none; or it is from before checkpoints were kept, and tells of the dropped part.
        return checkpoint.but(summary=None, context_after=0)

    earlier = {ids[last]: moved(one) for last, one in source.checkpoints.items() if last in ids}
    checkpoints.replace(tx, to, earlier)
    state = source.state.but(**dict(moved(_checkpoint_at(source, cut))), epoch=new_id())
    tx.save_session_state(to, state.but(cut=(at := _cut_at(tx, source, cut))))
    if source.info.handoffs and at.origin.agent:  # a handoff in the dropped part is undone
        sessions.touch(tx, to, time.time(), agent=at.origin.agent)
    kept = call_ids(source.outlines[:cut])
    effects.replace(
        tx, to, [e if e.call_id in kept else e.but(call_id=None) for e in source.effects]
    )


def _checkpoint_at(source: _Source, cut: int) -> Checkpoint:
    """The summary and the allow rules as they were then, with today's other rules."""
    today, last_kept = Checkpoint.model_validate(dict(source.state)), max([0, *source.ids[:cut]])
    if cut == len(source.ids):
        return today
    then = next((one for last, one in source.checkpoints.items() if last > last_kept), today)
    rules = then.rules
    if source.approved & call_ids(source.outlines[cut:]):
        # A rule from before checkpoints were kept may have come with any of those approvals.
        undated = next(iter(source.checkpoints.values()), today).rules
        rules = [rule for rule in rules if rule not in undated]
    return then.but(
        rules=[rule for rule in today.rules if rule.behavior != "allow" or rule in rules],
        limited_rules=[
            one
            for one in today.limited_rules
            if one.rule.behavior != "allow" or one in then.limited_rules
        ],
    )


def _cut_at(tx: Transaction, source: _Source, cut: int) -> Cut:
    session, outlines, turns = source.info.id, source.outlines, 0
    if source.state.cut:
        turns = source.state.cut.turns
    elif source.latest:
        turns = source.latest.progress.earlier_turns + source.latest.progress.turns
    turns -= count_turns(outlines) - count_turns(outlines[:cut])
    reply_id = reply_at(outlines, cut) if cut < len(outlines) else None
    origin = _origin_of(tx, session, reply_id) if reply_id else what_to_start(tx, session)[0]
    if origin and source.info.handoffs:
        # A reply's row names its last agent, and each entry the one that it had then.
        nearest_first = (*source.bodies[cut:], *reversed(source.bodies[:cut]))
        names = (body["head"]["name"] for body in nearest_first if body["head"]["id"] == reply_id)
        origin = origin.but(agent=next(names, origin.agent))
    return Cut(turns=max(turns, 0), origin=origin or Origin())


def _with_endings(tx: Transaction, source: _Source, cut: int) -> list[Json]:
    """A reply's row stays with its own session, so a copy of its message says how it ended."""
    own = select(replies.c.id).where(replies.c.session_id == source.info.id)
    endings = {
        reply.id: {
            "usage": reply.progress.usage.dump(),
            "finished_at": datetime.fromtimestamp(reply.ended_at, UTC).isoformat(),
        }
        for reply in tx.peek_replies(tx.execute(own).scalars())
        if reply.ended_at
    }
    return [
        body | {"head": body["head"] | endings[entry.message_id]}
        if entry.role == "assistant" and entry.message_id in endings
        else body
        for body, entry in zip(source.bodies[:cut], source.outlines, strict=False)
    ]


def _add_entries(tx: Transaction, session: str, bodies: Sequence[Json]) -> None:
    rows = [
        {
            "session_id": session,
            "call_id": body["block"]["id"] if body["block"]["type"] == "tool_call" else None,
            "body": encode(body),
        }
        for body in bodies
    ]
    if rows:
        _ADD_ENTRIES.run(tx.connection, rows)
