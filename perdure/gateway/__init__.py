"""An HTTP service in front of the client, with callers and roles."""

from perdure.gateway.access import Access
from perdure.gateway.app import create_app
from perdure.gateway.authentication import Authenticate, Tokens
from perdure.gateway.authorisation import Act
from perdure.gateway.jwts import JWTs
from perdure.gateway.principal import Principal
from perdure.gateway.problems import Problem
from perdure.gateway.routing import Caller, api_router
from perdure.gateway.sse import EventStream

__all__ = [
    "Access",
    "Act",
    "Authenticate",
    "Caller",
    "EventStream",
    "JWTs",
    "Principal",
    "Problem",
    "Tokens",
    "api_router",
    "create_app",
]
