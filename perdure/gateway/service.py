"""What all requests to one gateway share."""

import asyncio
from collections.abc import Collection, Sequence

from fastapi import Request

from perdure.client import Client
from perdure.gateway.access.offered_agents import OfferedAgents
from perdure.gateway.auth.authentication import Authenticate
from perdure.gateway.auth.quotas import Quotas
from perdure.gateway.http.outages import Outages


class Service:
    def __init__(
        self,
        client: Client,
        authenticate: Sequence[Authenticate],
        agents: Collection[str] | None,
        origins: Collection[str],
    ) -> None:
        self.client, self.authenticate, self.origins = client, authenticate, origins
        self.agents = OfferedAgents(client, agents)
        self.quotas = Quotas(client.limits)
        self.outages = Outages(client)
        self.stopping = asyncio.Event()
        """Set to end every stream and wait, which would otherwise hold up a shutdown."""


def service_of(request: Request) -> Service:
    service: Service = request.app.state.service
    return service
