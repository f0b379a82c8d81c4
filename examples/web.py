"""The support agent over HTTP: replies as server-sent events, and approvals.

Try it with: uvicorn examples.web:app
It has no authentication. Add yours, because whoever reaches it can approve refunds.
"""

import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Annotated

from fastapi import Body, FastAPI, Header, Request
from fastapi.responses import JSONResponse, StreamingResponse

from examples.support import support
from perdure import InputRefused, NotFound, PerdureError, local


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    # In production, use `await Client.connect()` here and run workers apart.
    async with local(support) as app.state.client:
        yield


app = FastAPI(lifespan=lifespan)


@app.exception_handler(PerdureError)
async def explain(request: Request, error: PerdureError) -> JSONResponse:
    status = 404 if isinstance(error, NotFound) else 409 if isinstance(error, InputRefused) else 503
    return JSONResponse({"detail": str(error)}, status)


@app.post("/sessions/{session}/messages")
async def send(session: str, text: Annotated[str, Body(embed=True)]) -> dict[str, str]:
    reply = await app.state.client.start(support, text, session=session, on_busy="queue")
    return {"reply_id": reply.id}


@app.get("/sessions/{session}/replies/{reply_id}/events")
async def follow(
    session: str, reply_id: str, last_event_id: Annotated[int, Header(ge=0)] = 0
) -> StreamingResponse:
    reply = await app.state.client.reply(session, reply_id)

    async def stream() -> AsyncIterator[str]:
        # A browser that reconnects sends the last id that it saw, and misses nothing.
        async for event in reply.events(after=last_event_id):
            yield f"id: {event.offset}\ndata: {json.dumps(event.dump())}\n\n"

    return StreamingResponse(stream(), media_type="text/event-stream")


@app.post("/sessions/{session}/calls/{call_id}")
async def answer(
    session: str, call_id: str, approved: Annotated[bool, Body(embed=True)]
) -> dict[str, str]:
    reply = await app.state.client.reply(session)
    return {"status": await (reply.confirm(call_id) if approved else reply.deny(call_id))}
