"""What the console reads beyond the API. The gateway's one authorisation decides here too."""

from typing import Any

from perdure.contracts.public import PendingCall
from perdure.core.errors import InputRefused
from perdure.core.events import Event
from perdure.core.messages import Msg
from perdure.core.session_details import Labels
from perdure.core.session_records import AnsweredCall, WorkerInfo
from perdure.gateway import authorisation
from perdure.gateway.access import Access
from perdure.gateway.authorisation import ADMIN, Act, answers_for, authorise
from perdure.gateway.console.temporal_ui import workflows_url
from perdure.gateway.jobs import Jobs


class ConsoleAccess(Access):
    @property
    def is_admin(self) -> bool:
        return ADMIN in self.principal.roles

    @property
    def pages(self) -> list[str]:
        """Those that are of use to this caller."""
        usable = {
            "inbox": True,
            "chat": authorise(self.principal, Act.CREATE, None) is None,
            "sessions": bool(answers_for(self.principal)),
            "jobs": authorise(self.principal, Act.RUN_JOBS, None) is None,
            "overview": self.is_admin,
        }
        return [page for page, is_usable in usable.items() if is_usable]

    @property
    def jobs(self) -> Jobs:
        return Jobs(self._client, self)

    def require_page(self, page: str) -> None:
        if page not in self.pages:
            raise InputRefused(
                f"The {page} page is not for your roles. Sign in with another token to use it.",
                code="forbidden",
            )

    def may_amend(self, call: PendingCall) -> bool:
        return self.may(Act.AMEND, call, call)

    async def count_waiting(self, **filters: Any) -> int:
        """How many calls the caller's inbox holds."""
        query = self._answerable(**filters)
        return await self._client.count_pending(**query) if query else 0

    async def answered(self, **filters: Any) -> list[AnsweredCall]:
        """The calls that have left the caller's inbox."""
        query = self._answerable(**filters)
        return await self._client.answered(**query) if query else []

    async def answered_in(self, session: str) -> dict[str, AnsweredCall]:
        """A session's answered calls by id, whoever they asked."""
        info = await self.session(session)
        return {call.id: call for call in await self._client.answered(info.root or session)}

    async def latest_messages(self, session: str, blocks: int) -> list[Msg]:
        await self.session(session)
        return await self._client.latest_messages(session, blocks=blocks)

    async def stored_events(
        self, session: str, reply_id: str, *, before: int | None, limit: int
    ) -> list[Event]:
        await self.session(session)
        return await self._client.stored_events(session, reply_id, before=before, limit=limit)

    async def workers(self) -> list[WorkerInfo] | None:
        """Workers serve every tenant, so only an admin of all tenants is shown them."""
        sees_all = self.is_admin and not self.principal.labels
        return await self._client.workers() if sees_all else None

    def temporal_ui(self) -> str | None:
        return workflows_url(self._client) if self.is_admin else None

    def _answerable(self, labels: Labels | None = None, **more: Any) -> dict[str, Any]:
        """The client's filters, or none if no session can match."""
        if (labels := self.lists.within(labels)) is None:
            return {}
        return more | {"labels": labels, "any_of": authorisation.answerable(self.principal)}
