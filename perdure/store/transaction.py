"""A transaction, and the replies that it has locked."""

import weakref
from collections.abc import Callable, Iterable, Sequence
from datetime import UTC, datetime
from functools import cache
from typing import Any

from sqlalchemy import Connection, Table, bindparam, delete, func, insert, select, union, update
from sqlalchemy.dialects import postgresql, sqlite

from perdure.contracts.public import PendingCall, Signal
from perdure.core.base_record import Json
from perdure.core.calls import CallRecord, Change, result_start
from perdure.core.errors import InputRefused
from perdure.core.events import Event, RequireExternalExecution, RequireUserConfirm
from perdure.core.messages import Block, CallState, Msg, ToolCallBlock
from perdure.core.records.session_records import News
from perdure.store import changes, outbox
from perdure.store.documents import (
    Ancestor,
    Entry,
    EventBatch,
    Notification,
    ReplyDetails,
    ReplyEnded,
    ReplyProgress,
    RunSignal,
    SessionState,
    Superseded,
    lost,
)
from perdure.store.engine.prepared_statements import IsAmong, Prepared
from perdure.store.feeds import news
from perdure.store.outbox import Destination
from perdure.store.replies import usage
from perdure.store.schema import (
    FOR_A_WORKER,
    attempts,
    calls,
    decode,
    encode,
    entries,
    events,
    holds,
    replies,
    sessions,
)

_SESSION_LOCKS = int.from_bytes(b"pdrs")
# Statements are built once: building one costs more than running it.
_REPLIES = select(
    *replies.c[
        "id", "session_id", "agent", "run_id", "created_at", "ended_at", "last_offset", "books"
    ]
)
_IS_REPLY = replies.c.id == bindparam("reply")
_ONE = Prepared(_REPLIES.where(_IS_REPLY))
_OLDEST_FIRST = _REPLIES.where(IsAmong(replies.c.id, bindparam("ids"))).order_by(
    replies.c.created_at
)
_SOME = Prepared(_OLDEST_FIRST)
# An answer locks a root and then its sub-agent, and a sub-agent's step needs both too. If each took
# its own first, they would deadlock. So a reply is locked only after its root, by one statement.
_own = replies.alias()
_ROOTS_FIRST = _REPLIES.order_by(replies.c.root_id.is_not(None), replies.c.id).with_for_update(
    of=replies
)
_ITS_ROOT = select(_own.c.root_id).where(_own.c.id == bindparam("reply")).scalar_subquery()
_LOCK_ONE = Prepared(_ROOTS_FIRST.where(_IS_REPLY | (replies.c.id == _ITS_ROOT)))
_ARE_WANTED = IsAmong(_own.c.id, bindparam("ids"))
_WITH_ROOTS = union(*(select(id).where(_ARE_WANTED) for id in _own.c["id", "root_id"]))
_LOCK_SOME = Prepared(_ROOTS_FIRST.where(replies.c.id.in_(_WITH_ROOTS)))
_SAVE_REPLY = Prepared(update(replies).where(_IS_REPLY))
_IS_CALL = (calls.c.root_session == bindparam("root")) & (calls.c.id == bindparam("call"))
_CALL = Prepared(select(calls.c.record).where(_IS_CALL, calls.c.reply_id == bindparam("reply")))
_SAVE_CALL = Prepared(update(calls).where(_IS_CALL))
_END_HOLDS = Prepared(
    delete(holds).where(holds.c.session == bindparam("root"), holds.c.id == bindparam("call"))
)
_TURN = Prepared(
    select(calls.c.record)
    .where(calls.c.reply_id == bindparam("reply"), calls.c.turn == bindparam("turn"))
    .order_by(calls.c.position)
)
_SESSION_STATE = Prepared(select(sessions.c.memory).where(sessions.c.id == bindparam("session")))
_SAVE_SESSION_STATE = Prepared(update(sessions).where(sessions.c.id == bindparam("session")))
_LATEST = Prepared(select(sessions.c.reply_id).where(sessions.c.id == bindparam("session")))
_LOCK_SESSION = Prepared(
    select(func.pg_advisory_xact_lock(_SESSION_LOCKS, func.hashtext(bindparam("session"))))
)
_DETAILS = Prepared(
    select(replies.c.metadata, *sessions.c["owner", "labels", "dropped_calls"])
    .join_from(replies, sessions, sessions.c.id == bindparam("session"))
    .where(_IS_REPLY)
)
_IS_ATTEMPT = (attempts.c.reply_id == bindparam("reply")) & (attempts.c.step == bindparam("name"))
_IS_ATTEMPT &= attempts.c.token == bindparam("own_token")
_WRITTEN = Prepared(select(attempts.c.written).where(_IS_ATTEMPT))
_NOTE_WRITTEN = Prepared(update(attempts).where(_IS_ATTEMPT))
_RELEASE = Prepared(delete(attempts).where(_IS_ATTEMPT))
_ADD_EVENTS = Prepared(insert(events))
_ADD_ENTRIES = Prepared(insert(entries).inline())


@cache
def _insert_if_new(dialect: str, table: Table) -> Prepared:
    make = postgresql.insert if dialect == "postgresql" else sqlite.insert
    return Prepared(make(table).on_conflict_do_nothing().inline())


def _waits_for(call: CallRecord) -> str | None:
    if call.wait and not call.taken_answer:
        return call.wait.kind.value
    return FOR_A_WORKER if call.wait or call.state == CallState.ALLOWED else None


class Transaction:
    def __init__(self, connection: Connection, clock: Callable[[], float], *, writes: bool) -> None:
        self.connection, self._clock = connection, clock
        self.execute = connection.execute
        self._writes = writes
        self._replies: dict[str, StoredReply] = {}
        self._new_entries: list[Json] = []
        self.news: list[News] = []
        # These three are acted on once the transaction has committed.
        self.topics: set[str] = set()
        self.emitted: dict[str, list[Json]] = {}
        self.signals: dict[str, list[outbox.OutboxEntry]] = {}
        """For each session that it signals, all that session's signals that are unsent."""

    @property
    def now(self) -> float:
        """By the store's clock, in seconds since the epoch."""
        return self._clock()

    @property
    def moment(self) -> datetime:
        return datetime.fromtimestamp(self.now, UTC)

    def changed(self, topic: str) -> None:
        """Wake whoever waits for a change in this topic."""
        self.topics.add(topic)

    def signal(self, session: str, signal: RunSignal) -> outbox.OutboxEntry:
        """Have a session's run signalled. Once the write returns, the entry has its `outcome`."""
        outbox.add(self, Destination.RUN, session, signal.compact())
        self.signals[session] = outbox.line(self, Destination.RUN, session)
        return self.signals[session][-1]

    def insert_if_new(self, table: Table, **row: Any) -> bool:
        statement = _insert_if_new(self.connection.dialect.name, table)
        return statement.run(self.connection, [row]) == 1

    def replies(self, reply_ids: Iterable[str]) -> dict[str, "StoredReply"]:
        """The replies that exist. If this transaction writes, they are locked, roots first."""
        wanted = list(reply_ids)
        rows: Iterable[Sequence[Any]]
        missing = {id for id in wanted if id not in self._replies}
        match list(missing):
            case []:
                rows = ()
            case [id]:
                rows = (_LOCK_ONE if self._writes else _ONE).rows(self.connection, reply=id)
            case ids:
                statement = _LOCK_SOME if self._writes else _SOME
                rows = statement.rows(self.connection, ids=IsAmong.pack(ids))
        self._replies |= {row[0]: StoredReply(self, row) for row in rows if row[0] in missing}
        return {id: self._replies[id] for id in wanted if id in self._replies}

    def peek_replies(self, reply_ids: Iterable[str]) -> list["StoredReply"]:
        """Like `replies`, but they are neither locked nor saved."""
        rows = _SOME.rows(self.connection, ids=IsAmong.pack(reply_ids))
        return [self._replies.get(row[0]) or StoredReply(self, row) for row in rows]

    def lock_session(self, session: str) -> None:
        """Take this before any reply's lock, to order a message against a reply that opens.

        A reply that is opening has no row to lock yet. A message filed for it meanwhile would be
        missed by it, and never read. SQLite has one writer at a time, and needs no such lock.

        The lock needs no row, so batches, schedules and rate limits take it too, each under a name
        of its own.
        """
        if self.connection.dialect.name == "postgresql":
            _LOCK_SESSION.rows(self.connection, session=session)

    def find_reply(self, reply_id: str) -> "StoredReply | None":
        return self.replies([reply_id]).get(reply_id)

    def latest_reply(self, session: str) -> "StoredReply | None":
        reply_id = _LATEST.value(self.connection, session=session)
        return None if reply_id is None else self.reply(reply_id)

    def reply(self, reply_id: str) -> "StoredReply":
        if not (found := self.find_reply(reply_id)):
            raise lost(f"reply {reply_id!r}")
        return found

    def unended_reply(self, reply_id: str) -> "StoredReply":
        if (reply := self.reply(reply_id)).ended_at is not None:
            raise ReplyEnded(reply_id)
        return reply

    def session_state(self, session: str) -> SessionState:
        stored = _SESSION_STATE.value(self.connection, session=session)
        if stored is None:
            raise lost(f"session {session!r}")
        return SessionState.model_validate(decode(stored))

    def save_session_state(self, session: str, state: SessionState) -> None:
        _SAVE_SESSION_STATE.run(
            self.connection, [{"session": session, "memory": encode(state.dump())}]
        )

    def add_entry(self, session: str, entry: Entry) -> None:
        call_id = entry.block.id if isinstance(entry.block, ToolCallBlock) else None
        body = encode(entry.dump())
        self._new_entries.append({"session_id": session, "call_id": call_id, "body": body})

    def add_messages(self, session: str, messages: Iterable[Msg]) -> None:
        for message in messages:
            head = message.but(content=[])
            for position, block in enumerate(message.content):
                self.add_entry(session, Entry(head=head, block=block, opens=position == 0))
                head = head.but(metadata={})

    def flush_entries(self) -> None:
        if self._new_entries:
            _ADD_ENTRIES.run(self.connection, self._new_entries)
            self._new_entries = []

    def flush(self) -> None:
        """Write what the replies have gathered."""
        stored = self._replies.values()
        if not (self._writes and stored):
            return
        self.flush_entries()
        if self.news:
            news.add(self.connection, self.news, self.now)
            self.changed(changes.NEWS)
        self.emitted = emitted = {
            reply.id: reply.new_events for reply in stored if reply.new_events
        }
        if emitted:
            rows = [
                {"reply_id": id, "position": event["offset"], "body": encode(event)}
                for id, batch in emitted.items()
                for event in batch
            ]
            _ADD_EVENTS.run(self.connection, rows)
        _SAVE_REPLY.run(self.connection, [reply.row() for reply in stored])


class StoredReply:
    """One reply. Its state, its transcript and its events change together or not at all."""

    def __init__(self, tx: Transaction, row: Sequence[Any]) -> None:
        # Weak, since a cycle for each transaction makes the collector stall every stream.
        self._tx: Transaction = weakref.proxy(tx)
        self.id: str = row[0]
        self.session: str = row[1]
        self.agent: str = row[2]
        self.run_id: str = row[3]
        self.created_at: float = row[4]
        self.ended_at: float | None = row[5]
        self.last_offset: int = row[6]
        self.progress = ReplyProgress.model_validate(decode(row[7]))
        ancestors = self.progress.ancestors
        self.root_reply = ancestors[0].reply_id if ancestors else self.id
        self.root_session = ancestors[0].session if ancestors else self.session
        self.new_events: list[Json] = []

    @property
    def agents(self) -> list[str]:
        """The names of those that govern it: its ancestors', and its own."""
        return [*(ancestor.agent for ancestor in self.progress.ancestors), self.agent]

    def as_ancestor(self) -> Ancestor:
        return Ancestor(reply_id=self.id, session=self.session, agent=self.agent)

    def row(self) -> Json:
        return {
            "reply": self.id,
            "run_id": self.run_id,
            "ended_at": self.ended_at,
            "last_offset": self.last_offset,
            "books": encode(self.progress.model_dump(exclude_defaults=True)),
        }

    def check_session(self, session: str) -> None:
        if self.session != session:
            raise InputRefused(
                f"The reply_id {self.id!r} is taken by session {self.session!r}. Choose another.",
                code="reply_id_taken",
            )

    def details(self) -> ReplyDetails:
        rows = _DETAILS.rows(self._tx.connection, reply=self.id, session=self.root_session)
        if not rows:
            raise lost(f"session {self.root_session!r}")
        metadata, owner, labels, dropped = rows[0]
        return ReplyDetails(
            decode(metadata), owner, decode(labels or "{}"), dropped and decode(dropped)
        )

    def announce(self, **fields: Any) -> None:
        """Tell those who watch. To them, a sub-agent's call is its root's."""
        ids = {"session": self.root_session, "reply_id": self.root_reply, "agent": self.agent}
        self._tx.news.append(News(at=self._tx.moment, **ids, **fields))

    def notify(self, call: PendingCall | None) -> None:
        """Have middleware told that a call waits, or with None that the reply has ended."""
        if task_queue := self.progress.notifies:
            body = Notification(reply_id=self.id, call=call).dump()
            outbox.add(self._tx, Destination.MIDDLEWARE, self.root_session, body, task_queue)

    def signal(self, signal: Signal, payload: Any = None) -> outbox.OutboxEntry:
        sent = RunSignal(signal=signal, payload=payload, reply_id=self.id, run_id=self.run_id)
        return self._tx.signal(self.session, sent)

    def wake(self) -> None:
        """Tell the reply's run that the store has moved a call on, which it would never notice."""
        if self.session not in self._tx.signals:
            self.signal(Signal.WAKE)

    def lineage(self) -> list["StoredReply"]:
        """This reply's ancestors, and itself."""
        return [*self._tx.replies(a.reply_id for a in self.progress.ancestors).values(), self]

    def emit(self, *events: Event) -> None:
        if self.ended_at is not None:
            return
        stamp = {"reply_id": self.id, "created_at": self._tx.moment.isoformat()}
        for event in events:
            self.last_offset += 1
            self.new_events.append(event.dump() | stamp | {"offset": self.last_offset})

    def write(self, batch: EventBatch, *, is_last: bool = False) -> None:
        """Emit those of an attempt's events that are new, if it still has its step.

        An attempt that is presumed dead may still be running. If it wrote beside its successor,
        subscribers would get both outputs mixed. So only the attempt on record may write.

        Args:
            is_last: The step is over, so the attempt is released with this.
        """
        connection = self._tx.connection
        key = {"reply": self.id, "name": batch.step, "own_token": batch.token}
        written = None if self.ended_at else _WRITTEN.value(connection, **key)
        if written is None:
            raise Superseded(batch.step)
        new = batch.events[written - batch.first :]
        if is_last or new:
            change = _RELEASE if is_last else _NOTE_WRITTEN
            row = key if is_last else key | {"written": written + len(new)}
            if not change.run(connection, [row]):  # another has taken the step just now
                raise Superseded(batch.step)
        self.emit(*new)
        usage.record(connection, batch.spent)

    def retract_output(self, change: Change, token: str | None = None) -> None:
        """Have subscribers drop what another attempt may have streamed.

        A lost attempt may have sent deltas that this result does not hold. Subscribers would show
        more than the transcript has, so the call's start is sent again, which clears them.
        """
        claim, start = change.call.claim, result_start(change.call)
        is_abandoned = claim is not None and claim.token != token
        if change.result and is_abandoned and start not in change.events:
            self.emit(start)

    def add_blocks(self, blocks: Sequence[Block]) -> None:
        """Extend the reply's own message."""
        created_at = datetime.fromtimestamp(self.created_at, UTC)
        head = Msg(id=self.id, name=self.agent, role="assistant", content=[], created_at=created_at)
        for block in blocks:
            # By the time a model sees a call it is finished. Until then, readers ask `calls`.
            settled = block.but(state=CallState.FINISHED) if block.type == "tool_call" else block
            self._tx.add_entry(self.session, Entry(head=head, block=settled))

    def call(self, call_id: str) -> CallRecord:
        keys = {"root": self.root_session, "call": call_id, "reply": self.id}
        if (record := _CALL.value(self._tx.connection, **keys)) is None:
            raise lost(f"call {call_id!r} of reply {self.id!r}")
        return CallRecord.model_validate(decode(record))

    def calls(self, turn: int | None = None) -> list[CallRecord]:
        """The calls of a turn; by default the latest."""
        keys = {"reply": self.id, "turn": self.progress.turns - 1 if turn is None else turn}
        rows = _TURN.rows(self._tx.connection, **keys)
        return [CallRecord.model_validate(decode(record)) for (record,) in rows]

    def save(self, call: CallRecord, **columns: Any) -> None:
        row = {"root": self.root_session, "call": call.id, "record": encode(call.compact())}
        _SAVE_CALL.run(self._tx.connection, [row | columns])

    def apply(self, change: Change) -> None:
        call = change.call
        row: Json = {
            "waiting_since": None,
            "wakes_at": call.wakes_at,
            "awaits_host": call.awaits_host,
        }
        row["waits_for"] = _waits_for(call)
        if call.is_open:
            row |= {"waiting_since": self._tx.now, "answered_by": call.answered_by}
        if change.ends_wait:
            row["answered_at"] = self._tx.now
            _END_HOLDS.run(self._tx.connection, [{"root": self.root_session, "call": call.id}])
        row["in_doubt_since"] = self._tx.now if call.in_doubt else None
        if call.in_doubt:
            row["answered_by"] = call.answered_by
        self.save(call, **row)
        self.emit(*change.events)
        if change.result:
            self.add_blocks([change.result])
        if change.ends_wait:
            self.announce(type="call.answered", call_id=call.id, answered_by=call.answered_by)
        if call.in_doubt and change.result:
            self.announce(type="call.in_doubt", call_id=call.id, answered_by=call.answered_by)
        if call.is_open:
            self._begin_wait(change, datetime.fromtimestamp(row["waiting_since"], UTC))

    def _begin_wait(self, change: Change, since: datetime) -> None:
        call, root = change.call, self._tx.reply(self.root_reply)
        if root is not self:
            requests = (RequireUserConfirm, RequireExternalExecution)
            root.emit(*(event for event in change.events if isinstance(event, requests)))
        for by in call.hold.shown if call.hold else ():
            holder = {"by_session": by.session, "by_id": by.id}
            self._tx.insert_if_new(holds, session=root.session, id=call.id, **holder)
        self.announce(type="call.waiting", call_id=call.id, answered_by=call.answered_by)
        pending = PendingCall.of(call, root.session, root.id, agent=self.agent, since=since)
        self.notify(pending)
