"""The support agent in an app of your own, with the gateway mounted behind your own sign-in.

Try it with: CUSTOMER_KEY=... MANAGER_KEY=... uvicorn examples.web:app
Then send one of those keys as `Authorization: Bearer KEY`. /openapi.json lists the routes.
"""

import os
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Annotated

from fastapi import Body, FastAPI, Header, Request

from examples.support import support
from perdure import local
from perdure.gateway import Caller, EventStream, Principal, api_router, create_app

PEOPLE = {
    "CUSTOMER_KEY": Principal("alice", roles=["user"]),
    "MANAGER_KEY": Principal("maria", roles=["approver"]),
}


async def authenticate(request: Request) -> Principal | None:
    """Look the caller up in your own accounts here."""
    given = request.headers.get("authorization", "").removeprefix("Bearer ").encode()
    for variable, person in PEOPLE.items():
        if (key := os.environ.get(variable)) and secrets.compare_digest(given, key.encode()):
            return person
    return None


# Routes of your own act through `Caller`, and so are authorised like the gateway's.
routes = api_router("/sessions/{session}")


@routes.post("/messages")
async def send(
    caller: Caller, session: str, text: Annotated[str, Body(embed=True)]
) -> dict[str, str]:
    reply = await caller.start(support.name, text, session=session, on_busy="queue")
    return {"reply_id": reply.id}


@routes.get("/replies/{reply_id}/events", response_class=EventStream)
async def follow(
    request: Request,
    caller: Caller,
    session: str,
    reply_id: str,
    last_event_id: Annotated[int, Header(ge=0)] = 0,
) -> EventStream:
    # A browser that reconnects sends the last id that it saw, and misses nothing.
    return EventStream.of_reply(request, await caller.reply(session, reply_id), last_event_id)


@routes.post("/calls/{call_id}")
async def answer(
    caller: Caller,
    session: str,
    call_id: str,
    approved: Annotated[bool, Body()],
    version: Annotated[int | None, Body()] = None,
) -> dict[str, str]:
    # Given the version that the person saw, an approval is refused if a message has come since.
    give = caller.confirm if approved else caller.deny
    return {"status": await give(session, call_id, version=version)}


@routes.post("/stop")
async def stop(caller: Caller, session: str) -> dict[str, list[str]]:
    return {"unread": [message.text for message in await caller.stop(session)]}


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    # In production, use `await Client.connect()` here and run workers apart.
    async with local(support) as client:
        gateway = create_app(client, authenticate=authenticate)
        gateway.include_router(routes)
        app.mount("/", gateway)  # or under a prefix, such as /agents
        yield


app = FastAPI(lifespan=lifespan, openapi_url=None)
