"""The part of the client that only reads the store, and so needs neither Temporal nor a worker."""

from collections.abc import AsyncGenerator, Collection, Iterable, Sequence
from contextlib import aclosing
from datetime import UTC, date, datetime, timedelta
from typing import get_args

from perdure.contracts.public import PendingCall
from perdure.contracts.snapshot import Snapshot
from perdure.core.errors import InputRefused, NotFound
from perdure.core.events import Event
from perdure.core.limits import Limits
from perdure.core.messages import Msg
from perdure.core.session_details import Labels, has_labels, read_details
from perdure.core.session_records import (
    AgentInfo,
    AnsweredCall,
    CallAudit,
    Context,
    Match,
    News,
    ReplyInfo,
    SessionInfo,
    SessionStatus,
    UnsettledCall,
    UsageRow,
    WorkerInfo,
)
from perdure.store import (
    Store,
    agent_registry,
    answered_calls,
    listings,
    queries,
    unsettled_calls,
    usage,
    workers,
)
from perdure.store.listings import Query
from perdure.store.usage import GROUPS, UsageQuery

Moment = datetime | date | timedelta
"""A `date`, or a `datetime` with no zone, is in UTC. A `timedelta` means that long ago."""


class StoreReader:
    def __init__(self, store: Store, task_queue: str, limits: Limits) -> None:
        self.task_queue = task_queue
        self.limits = limits
        self.store_name = store.name
        """The store's address, without its password."""
        self._store = store

    async def history(
        self, session: str, *, limit: int | None = None, offset: int = 0
    ) -> list[Msg]:
        """The whole transcript, or a page of it, oldest first."""
        self.limits.check_id(session, "session id")
        check_page(limit, offset)
        return await self._store.bulk.read(queries.history, session, limit, offset)

    async def latest_messages(self, session: str, *, blocks: int = 100) -> list[Msg]:
        """The end of the transcript, with each steering message in its place inside its reply."""
        self.limits.check_id(session, "session id")
        check_page(blocks, 0)
        return await self._store.bulk.read(queries.latest_messages, session, blocks)

    async def stored_events(
        self, session: str, reply_id: str, *, before: int | None = None, limit: int = 1000
    ) -> list[Event]:
        """A reply's latest events, or the last before an offset. It waits for none."""
        self.limits.check_id(session, "session id")
        self.limits.check_id(reply_id, "reply_id")
        check_page(limit, 0 if before is None else before)
        found = await self._store.bulk.read(queries.stored_events, session, reply_id, before, limit)
        if found is None:
            raise NotFound(f"Session {session!r} has no reply {reply_id!r}. See its replies.")
        return found

    async def context(self, session: str) -> Context:
        """The summary and the messages that the model still sees."""
        self.limits.check_id(session, "session id")
        return await self._store.bulk.read(queries.context, session)

    async def snapshot(self, session: str) -> Snapshot:
        """All that a chat window shows, from one consistent read."""
        self.limits.check_id(session, "session id")
        if (found := await self._store.bulk.read(queries.snapshot, session)) is None:
            raise self._no_session(session)
        return found

    async def calls(self, session: str) -> list[CallAudit]:
        """Every tool call of a session and its sub-agents, with who decided what and when."""
        self.limits.check_id(session, "session id")
        return await self._store.bulk.read(queries.audit, session)

    async def replies(self, session: str) -> list[ReplyInfo]:
        """A session's replies, oldest first, without those that a rewind has dropped."""
        await self.session(session)
        return await self._store.bulk.read(listings.list_replies, session)

    async def session(self, id: str) -> SessionInfo:
        """One session, as the store has it."""
        self.limits.check_id(id, "session id")
        if (found := await self._store.read(listings.find_session, id)) is None:
            raise self._no_session(id)
        return found

    async def sessions(
        self,
        *,
        limit: int = 100,
        offset: int = 0,
        owner: str | None = None,
        labels: Labels | None = None,
        agent: str | None = None,
        status: SessionStatus | None = None,
        answered_by: Collection[str] | None = None,
        hidden: bool | None = None,
        any_of: Sequence[Match] | None = None,
    ) -> list[SessionInfo]:
        """A page of the sessions that match every filter, the one with the newest reply first.

        Args:
            labels: A session must have all of these.
            answered_by: Roles, for one of which a call of the session waits or has waited.
            any_of: A session must also fit one of these.
        """
        if status not in (None, *get_args(SessionStatus)):
            raise InputRefused(f"status is {status!r}. Use {', '.join(get_args(SessionStatus))}.")
        query = self._query(owner, labels, agent, answered_by, any_of, limit, offset)
        return await self._store.bulk.read(listings.list_sessions, query, status, hidden)

    async def pending(
        self,
        session: str | None = None,
        *,
        limit: int | None = None,
        offset: int = 0,
        owner: str | None = None,
        labels: Labels | None = None,
        agent: str | None = None,
        answered_by: Collection[str] | None = None,
        any_of: Sequence[Match] | None = None,
    ) -> list[PendingCall]:
        """The calls that wait for someone and match every filter, oldest first.

        Args:
            agent: The one that made the call, or the one whose session it is in.
            answered_by: Roles, for one of which the call must ask.
            any_of: A call must also fit one of these.
        """
        if session is not None:
            self.limits.check_id(session, "session id")
        query = self._query(owner, labels, agent, answered_by, any_of, limit, offset)
        return await self._store.bulk.read(listings.pending, session, query)

    async def count_pending(
        self,
        *,
        owner: str | None = None,
        labels: Labels | None = None,
        agent: str | None = None,
        answered_by: Collection[str] | None = None,
        any_of: Sequence[Match] | None = None,
    ) -> int:
        """How many calls `pending` would list."""
        query = self._query(owner, labels, agent, answered_by, any_of, None, 0)
        return await self._store.bulk.read(listings.count_pending, query)

    async def unsettled(
        self,
        session: str | None = None,
        *,
        limit: int | None = None,
        offset: int = 0,
        owner: str | None = None,
        labels: Labels | None = None,
        agent: str | None = None,
        answered_by: Collection[str] | None = None,
        any_of: Sequence[Match] | None = None,
        is_waiting: bool | None = None,
    ) -> list[UnsettledCall]:
        """The calls that may have taken effect, oldest first, with the filters of `pending`.

        Args:
            is_waiting: False leaves out the calls that `pending` lists too.
        """
        if session is not None:
            self.limits.check_id(session, "session id")
        query = self._query(owner, labels, agent, answered_by, any_of, limit, offset)
        return await self._store.bulk.read(unsettled_calls.oldest_first, session, query, is_waiting)

    async def count_unsettled(
        self,
        *,
        owner: str | None = None,
        labels: Labels | None = None,
        agent: str | None = None,
        answered_by: Collection[str] | None = None,
        any_of: Sequence[Match] | None = None,
        is_waiting: bool | None = None,
    ) -> int:
        """How many calls `unsettled` would list."""
        query = self._query(owner, labels, agent, answered_by, any_of, None, 0)
        return await self._store.bulk.read(unsettled_calls.count, query, is_waiting)

    async def answered(
        self,
        session: str | None = None,
        *,
        limit: int | None = None,
        offset: int = 0,
        owner: str | None = None,
        labels: Labels | None = None,
        agent: str | None = None,
        answered_by: Collection[str] | None = None,
        any_of: Sequence[Match] | None = None,
    ) -> list[AnsweredCall]:
        """The calls whose wait has ended, latest first, with the filters of `pending`."""
        if session is not None:
            self.limits.check_id(session, "session id")
        query = self._query(owner, labels, agent, answered_by, any_of, limit, offset)
        return await self._store.bulk.read(answered_calls.latest_first, session, query)

    async def usage(
        self,
        *,
        by: str | Iterable[str] = (),
        since: Moment | None = None,
        until: Moment | None = None,
        owner: str | None = None,
        labels: Labels | None = None,
    ) -> list[UsageRow]:
        """What model calls have spent: one row for each group, or one for all.

        Args:
            by: Any of `owner`, `agent`, `model`, `day` and `labels.NAME`.
            until: The first moment that is left out.
        """
        groups = list(dict.fromkeys([by] if isinstance(by, str) else by))
        for group in groups:
            if group not in GROUPS and not str(group).startswith("labels."):
                raise InputRefused(f"by has {group!r}. Use {', '.join(GROUPS)} or labels.NAME.")
        details = read_details(self.limits, owner, labels)
        query = UsageQuery(
            by=[group for group in groups if group in GROUPS],
            by_labels=[group.removeprefix("labels.") for group in groups if group not in GROUPS],
            since=_seconds(since, "since", self._store.now()),
            until=_seconds(until, "until", self._store.now()),
            owner=details.owner,
            labels=details.labels,
        )
        return await self._store.bulk.read(lambda tx: usage.total(tx.connection, query))

    def watch(
        self,
        *,
        session: str | None = None,
        owner: str | None = None,
        labels: Labels | None = None,
        after: int | None = None,
    ) -> AsyncGenerator[News]:
        """Live news, from this call on, of the sessions that match every filter.

        Args:
            after: The last `offset` that you saw. What has come since is kept for an hour.
        """
        if not (after is None or (isinstance(after, int) and 0 <= after < 2**63)):
            raise InputRefused(f"after is {after!r}. Give the last offset that you saw.")
        wanted, since = read_details(self.limits, owner, labels), self._store.now()
        if session is not None:
            self.limits.check_id(session, "session id")

        async def matching() -> AsyncGenerator[News]:
            feed = self._store.news
            source = feed.follow(since) if after is None else feed.resume(after, since)
            async with aclosing(source) as everything:
                async for news in everything:
                    is_wanted = session in (None, news.session) and owner in (None, news.owner)
                    if is_wanted and has_labels(news.labels, wanted.labels):
                        yield news

        return matching()

    async def agents(self, *, live: bool = True) -> list[AgentInfo]:
        """The agents that live workers serve on this task queue; or all that any has served."""
        known = await self._store.read(agent_registry.registered, self.task_queue)
        tools: dict[str, set[str]] = {}
        for worker in await self.workers():
            for name, its in worker.agents.items():
                tools.setdefault(name, set()).update(its)
        return [
            agent.but(tools=sorted(tools.get(agent.name, ())))
            for agent in known
            if agent.name in tools or not live
        ]

    async def workers(self) -> list[WorkerInfo]:
        """The live workers on this client's task queue, oldest first."""
        return await self._store.read(workers.live, self._store.locks, self.task_queue)

    def _query(
        self,
        owner: str | None,
        labels: Labels | None,
        agent: str | None,
        answered_by: Collection[str] | None,
        any_of: Sequence[Match] | None,
        limit: int | None,
        offset: int,
    ) -> Query:
        check_page(limit, offset)
        roles = [answered_by] if isinstance(answered_by, str) else answered_by
        if any_of and len(any_of) == 1:  # then its owner or its roles can come from an index
            owner = any_of[0].owner if owner is None else owner
            roles = any_of[0].answered_by if roles is None else roles
        for role in roles or ():
            self.limits.check_id(role, "role")
        if agent is not None:
            self.limits.check_id(agent, "agent name")
        return Query(
            owner=owner,
            labels=read_details(self.limits, owner, labels).labels,
            agent=agent,
            answered_by=None if roles is None else list(roles),
            any_of=any_of,
            limit=limit,
            offset=offset,
        )

    def _no_session(self, session: str) -> NotFound:
        return NotFound(
            f"There is no session {session!r} in {self._store.name}. "
            "`perdure sessions` lists those that there are."
        )


def check_page(limit: int | None, offset: int) -> None:
    is_limit = limit is None or (isinstance(limit, int) and 0 < limit < 2**31)
    if not (is_limit and isinstance(offset, int) and 0 <= offset < 2**31):
        raise InputRefused(f"limit is {limit} and offset {offset}. Give 1 or more and 0 or more.")


def _seconds(moment: Moment | None, name: str, now: float) -> float | None:
    match moment:
        case None:
            return None
        case timedelta():
            return now - moment.total_seconds()
        case datetime():
            return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
        case date():
            return datetime(moment.year, moment.month, moment.day, tzinfo=UTC).timestamp()
    raise InputRefused(f"{name} is {moment!r}. Give a datetime, a date or a timedelta.")
