"""The lists, the usage and the news, each with only what one caller may see.

The caller's rights become filters of the client's own query, so that a page is full however little
of the store is the caller's.
"""

from collections.abc import AsyncGenerator, Collection, Iterable
from contextlib import aclosing
from datetime import date, datetime

from perdure.client import Client
from perdure.contracts.public import PendingCall
from perdure.core.errors import NotFound
from perdure.core.session_details import Labels
from perdure.core.session_records import (
    Match,
    News,
    SessionInfo,
    SessionStatus,
    UnsettledCall,
    UsageRow,
)
from perdure.gateway import authorisation
from perdure.gateway.authorisation import ADMIN, USER, Act, authorise
from perdure.gateway.principal import Principal
from perdure.gateway.screened_client import screened


class Lists:
    def __init__(self, client: Client, principal: Principal) -> None:
        self._client, self._principal = screened(client, principal), principal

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
    ) -> list[SessionInfo]:
        """What a user has hidden is left out of that user's list, unless `hidden` is given."""
        if (labels := self.within(labels)) is None:
            return []
        return await self._client.sessions(
            limit=limit,
            offset=offset,
            owner=owner,
            labels=labels,
            agent=agent,
            status=status,
            answered_by=answered_by,
            hidden=hidden,
            any_of=authorisation.readable(self._principal, own_hidden=hidden is not None),
        )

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
        answerable: bool = False,
    ) -> list[PendingCall]:
        """With `answerable`, only those that ask for the caller, as an inbox shows them."""
        if (labels := self.within(labels)) is None:
            return []
        return await self._client.pending(
            session,
            limit=limit,
            offset=offset,
            owner=owner,
            labels=labels,
            agent=agent,
            answered_by=answered_by,
            any_of=self._calls(answerable),
        )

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
        answerable: bool = False,
        is_waiting: bool | None = None,
    ) -> list[UnsettledCall]:
        """The calls in doubt. With `is_waiting=False`, without those that `pending` lists too."""
        if (labels := self.within(labels)) is None:
            return []
        return await self._client.unsettled(
            session,
            limit=limit,
            offset=offset,
            owner=owner,
            labels=labels,
            agent=agent,
            answered_by=answered_by,
            any_of=self._calls(answerable),
            is_waiting=is_waiting,
        )

    async def usage(
        self,
        *,
        by: Iterable[str] = (),
        since: datetime | date | None = None,
        until: datetime | date | None = None,
        owner: str | None = None,
        labels: Labels | None = None,
    ) -> list[UsageRow]:
        """An admin's is that of its labels, and a user's its own. An approver has none."""
        caller, labels = self._principal, self.within(labels)
        is_own = USER in caller.roles and owner in (None, caller.id)
        if labels is None or not (is_own or ADMIN in caller.roles):
            return []
        owner = owner if ADMIN in caller.roles else caller.id
        return await self._client.usage(by=by, since=since, until=until, owner=owner, labels=labels)

    def watch(
        self,
        *,
        session: str | None = None,
        owner: str | None = None,
        labels: Labels | None = None,
        after: int | None = None,
    ) -> AsyncGenerator[News]:
        everything = self._client.watch(session=session, owner=owner, labels=labels, after=after)

        async def visible() -> AsyncGenerator[News]:
            async with aclosing(everything):
                async for news in everything:
                    if await self._may_see(news):
                        yield news

        return visible()

    def _calls(self, answerable: bool) -> list[Match] | None:
        if answerable:
            return authorisation.answerable(self._principal)
        return authorisation.readable(self._principal, own_hidden=True)

    async def _may_see(self, news: News) -> bool:
        """An approver also reads a session for an earlier call, which only the store knows of."""
        caller = self._principal
        if authorise(caller, Act.READ, news) is None:
            return True
        role = next(iter(authorisation.answers_for(caller)), None)
        if role is None or authorise(caller, Act.READ, news.but(answered_by=role)):
            return False
        try:
            return authorise(caller, Act.READ, await self._client.session(news.session)) is None
        except NotFound:
            return False

    def within(self, labels: Labels | None) -> Labels | None:
        """The wanted labels together with the caller's, or None if no session can have both."""
        both = {**(labels or {}), **self._principal.labels}
        return both if (labels or {}).items() <= both.items() else None
