"""Server-sent events.

A frame is made only once the one before it has been taken by the connection, so a slow reader costs
no more memory than a quick one. Lines end in LF, the only ending that every chat client reads.
"""

import asyncio
import random
import time
from collections.abc import AsyncGenerator, Callable, Iterable, Mapping
from contextlib import aclosing, suppress
from typing import Any, Self

from fastapi import Request, Response
from fastapi.sse import KEEPALIVE_COMMENT, format_sse_event
from starlette.exceptions import HTTPException
from starlette.types import Receive, Scope, Send

from perdure.client import Reply
from perdure.core.errors import PerdureError, StoreUnavailable
from perdure.gateway.auth.authentication import check_unchanged
from perdure.gateway.http.json_response import to_json
from perdure.gateway.http.problems import HttpError, Problem, problem_of
from perdure.gateway.http.routing import access_of
from perdure.gateway.service import service_of
from perdure.plumbing.background import first_of

KEEP_ALIVE_SECONDS = 10.0
RECHECK_SECONDS = 3.0
_LAST_FRAME_SECONDS = 1.0
# These headers keep proxies from holding frames back.
_HEADERS = {"Cache-Control": "no-store, no-transform", "X-Accel-Buffering": "no"}


def frame(data: Any, *, id: int | None = None, event: str | None = None) -> bytes:
    """One event, whose data is a value as JSON."""
    # The id goes first, for a reader that acts on each line of data as it comes.
    head = b"" if id is None else b"id: %d\n" % id
    return head + format_sse_event(data_str=to_json(data), event=event)


def documented_stream(schema: str) -> dict[int | str, dict[str, Any]]:
    """The `responses` of a route that streams, given the name of the schema of its events' data."""
    either = [{"$ref": f"#/components/schemas/{name}"} for name in (schema, "Problem")]
    data = {"type": "string", "contentMediaType": "application/json"}
    fields = {"data": data | {"contentSchema": {"anyOf": either}}}
    content = {"text/event-stream": {"itemSchema": {"type": "object", "properties": fields}}}
    description = f"Each event's data is `{schema}`. One named `problem` cuts the stream short."
    return {200: {"description": description, "content": content}}


def _problem_frames(problem: Problem) -> Iterable[bytes]:
    return [frame(problem, event="problem")]


class EventStream(Response):
    """Sends frames until they end, the reader hangs up, or the caller may no longer have them.

    Args:
        frames: Closed when the stream ends, for whatever reason. Do what may be refused before
            making the stream, since by its first frame the status has been sent.
        session: The session that the caller must stay able to read.
        on_problem: The last frames of a stream that an error or a revoked token cuts short.
        status_code: FastAPI reads its default to describe a route that has this response class.
    """

    media_type = "text/event-stream"

    def __init__(
        self,
        request: Request,
        frames: AsyncGenerator[bytes],
        *,
        session: str | None = None,
        on_problem: Callable[[Problem], Iterable[bytes]] = _problem_frames,
        headers: Mapping[str, str] | None = None,
        status_code: int = 200,
    ) -> None:
        self.status_code, self.background = status_code, None
        self.init_headers({**_HEADERS, **(headers or {})})
        self._request, self._frames = request, frames
        self._session, self._on_problem = session, on_problem
        self._service = service_of(request)
        self._sent_at = self._authorised_at = time.monotonic()

    @classmethod
    def of_reply(cls, request: Request, reply: Reply, after: int = 0, until: Any = "ended") -> Self:
        """A reply's events as they are, each with its offset as its id."""

        async def frames() -> AsyncGenerator[bytes]:
            async for event in reply.events(after, until):
                yield frame(event.dump(), id=event.offset)

        return cls(request, frames(), session=reply.session)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def write(body: bytes, *, more: bool = True) -> None:
            await send({"type": "http.response.body", "body": body, "more_body": more})
            self._sent_at = time.monotonic()

        async def end(frames: Iterable[bytes]) -> None:
            with suppress(TimeoutError):  # the reader has stopped reading
                async with asyncio.timeout(_LAST_FRAME_SECONDS):
                    await write(b"".join(frames), more=False)

        with self._service.quotas.stream((await access_of(self._request)).principal):
            start = {"status": self.status_code, "headers": self.raw_headers}
            await send({"type": "http.response.start", **start})
            try:
                await first_of(
                    self._send_frames(write),
                    self._keep_alive(write),
                    self._check_caller(),
                    self._fail_on_shutdown(),
                    hang_up(receive),
                )
            except Exception as error:
                await end(self._on_problem(problem_of(error, self._request)))
                # An application's own `authenticate` may refuse with an `HTTPException`.
                if not isinstance(error, PerdureError | HTTPException):
                    raise  # for the server to log
            else:
                await end(())

    async def _send_frames(self, write: Callable[[bytes], Any]) -> None:
        async with aclosing(self._frames):
            async for one in self._frames:
                if self._session and time.monotonic() > self._authorised_at + RECHECK_SECONDS:
                    await (await access_of(self._request)).session(self._session)
                    self._authorised_at = time.monotonic()
                await write(one)

    async def _keep_alive(self, write: Callable[[bytes], Any]) -> None:
        await write(KEEPALIVE_COMMENT)  # some proxies hold the headers back until there is a body
        while True:
            await asyncio.sleep(self._sent_at + KEEP_ALIVE_SECONDS - time.monotonic())
            if time.monotonic() >= self._sent_at + KEEP_ALIVE_SECONDS:
                await write(KEEPALIVE_COMMENT)

    async def _check_caller(self) -> None:
        principal = (await access_of(self._request)).principal
        while True:
            await asyncio.sleep(RECHECK_SECONDS * random.uniform(0.8, 1))
            with suppress(StoreUnavailable):  # then there are no events to give away either
                await check_unchanged(self._request, self._service.authenticate, principal)

    async def _fail_on_shutdown(self) -> None:
        await self._service.stopping.wait()
        raise HttpError(503, "shutting_down", "This gateway is shutting down. Connect again.")


async def hang_up(receive: Receive) -> None:
    """Wait until the caller has gone. A server does not cancel a request for that."""
    while (await receive())["type"] != "http.disconnect":
        pass
