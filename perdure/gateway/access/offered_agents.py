"""The agents that callers may start."""

from collections.abc import Collection

from perdure.client import Client
from perdure.core.errors import UnknownAgent
from perdure.core.records.session_records import AgentInfo, SessionInfo


class OfferedAgents:
    """The agents that are named, or else all that a worker has served other than as a sub-agent."""

    def __init__(self, client: Client, names: Collection[str] | None) -> None:
        self._client, self._names = client, names

    async def describe(self, *, live: bool) -> list[AgentInfo]:
        return [
            agent
            for agent in await self._client.agents(live=live)
            if (not agent.is_sub_agent if self._names is None else agent.name in self._names)
        ]

    async def check(self, name: str, session: SessionInfo | None = None) -> None:
        """No worker needs to be up: a message waits for one.

        Args:
            session: In this session, an agent that an offered one handed off to is on offer too.
        """
        names = self._names
        if names is None:
            names = [agent.name for agent in await self.describe(live=False)]
        if name not in (session.agents_reached_from(names) if session else names):
            raise UnknownAgent(f"The gateway offers no agent {name!r}.")
