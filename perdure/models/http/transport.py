"""One HTTP request through an SDK client, read as raw JSON.

`client.post` keeps the client's routing and authentication. It skips the typed methods, which
walk every message on the way out and build a model of every event on the way in.
"""

import asyncio
import json
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator
from contextlib import aclosing
from typing import Any

from pydantic_core import to_json

from perdure.core.base_record import Json
from perdure.core.errors import ModelError
from perdure.core.records.limits import Limits
from perdure.core.text import clip
from perdure.core.turns.chunks import ModelChunk, StopChunk
from perdure.models.http.errors import Rejection, is_network_failure
from perdure.models.http.response_reader import Reader
from perdure.models.http.sdk_clients import Clients
from perdure.observability.log import log
from perdure.observability.redaction import describe

# A complete response is still read to its end, for its usage and to keep the connection.
_TAIL_SECONDS = 2.0
_DONE = "[DONE]"


class Transport:
    def __init__(self, clients: Clients, path: str, options: Json) -> None:
        self._client = clients.current()
        self._package = clients.sdk.load()
        self._is_given = clients.is_given
        self._path = path
        self._options = {**clients.sdk.request_options, **options, "max_retries": 0}
        self.host: str = self._client.base_url.host
        timeout = options.get("timeout", self._client.timeout)
        self._read_timeout: float | None = getattr(timeout, "read", timeout)

    async def send(self, body: Json) -> Any:
        """The open stream if `body` asks for one, and otherwise the whole response."""
        try:
            # Bytes are much the quicker, but cloud clients route by what the body holds.
            payload: Json = {"body": body} if self._is_given else {"content": to_json(body)}
            async with asyncio.timeout(self._read_timeout):
                return await self._client.post(
                    self._path,
                    **payload,
                    options=self._options,
                    cast_to=object,
                    stream=bool(body.get("stream")),
                    stream_cls=self._package.AsyncStream[object],
                )
        except Exception as error:
            raise self._failure(error, sent=False) from None

    async def read(
        self, response: Any, reader: Reader, limits: Limits
    ) -> AsyncGenerator[ModelChunk, None]:
        if not isinstance(response, self._package.AsyncStream):
            for chunk in _interpret(reader, response, reader.read_whole):
                yield chunk
            return
        # A reader holds some events back, such as those of a call that has no name yet.
        held_back, is_done = 0, False
        # The SDK's own iterator hides `[DONE]`, and the usage that comes with an error.
        async with response, aclosing(response._iter_events()) as events:
            while event := await self._next_event(events, is_over=reader.complete or is_done):
                is_done |= event.data.startswith(_DONE)
                held_back += (size := len(event.data))
                for chunk in _read_event(reader, event):
                    held_back, size = held_back - size, 0
                    yield chunk
                if held_back > limits.turn_bytes:
                    cause = limits.exceeded("turn_bytes", "The size of this turn")
                    log().warning("turn cut off", reason=str(cause))
                    yield StopChunk("length")
                    return
        if not reader.complete:
            raise _unfinished(response.response.headers.get("content-type", ""))

    async def _next_event(self, events: AsyncIterator[Any], *, is_over: bool) -> Any:
        try:
            # The SDK's own timeout counts bytes, so keep-alive pings would defeat it.
            async with asyncio.timeout(_TAIL_SECONDS if is_over else self._read_timeout):
                async for event in events:
                    if event.data and event.event != "ping":
                        return event
        except Exception as error:
            if not is_over:
                raise self._failure(error, sent=True) from None
        return None

    def _failure(self, error: Exception, *, sent: bool) -> ModelError:
        package, url = self._package, self._client.base_url
        address = url.netloc.decode()
        if isinstance(error, TimeoutError | package.APITimeoutError):
            message = f"timed out waiting for {address}. If the model is slow, raise timeout=."
            return ModelError(message, retryable=True)
        if isinstance(error, package.APIConnectionError):
            cause = describe(error.__cause__ or error).rstrip(".: ")
            remedy = "" if sent else " Check the base URL, and that the server is up."
            message = f"the connection to {address} failed ({cause}).{remedy}"
            return ModelError(message, retryable=True)
        if isinstance(error, package.APIStatusError) and error.status_code >= 300:
            return Rejection(error.body, error.status_code, error.response.headers)
        if isinstance(error, package.APIError):
            return Rejection(error.body or error.message)
        if sent or isinstance(error, json.JSONDecodeError | UnicodeDecodeError):
            return _malformed(describe(error))
        # A given client may fetch a token first, by an HTTP library of its own.
        message = f"the request could not be sent ({describe(error)})."
        return ModelError(message, retryable=is_network_failure(error))


def _read_event(reader: Reader, event: Any) -> Iterator[ModelChunk]:
    if event.data.startswith(_DONE):
        return reader.read_done()
    try:
        data = json.loads(event.data)
    except (ValueError, RecursionError) as error:
        if event.event == "error":
            raise Rejection(event.data) from None
        if reader.complete:
            return iter(())
        raise _malformed(describe(error)) from None
    return _interpret(
        reader, data, reader.read_error if event.event == "error" else reader.read_event
    )


def _interpret(
    reader: Reader, data: object, read: Callable[[Json], Iterator[ModelChunk]]
) -> Iterator[ModelChunk]:
    if not isinstance(data, dict):
        raise _malformed("not a JSON object; check the base URL")
    try:
        yield from reader.read_error(data) if data.get("error") else read(data)
    except (LookupError, TypeError, AttributeError, ValueError) as error:
        raise _malformed(describe(error)) from None


def _malformed(detail: str) -> ModelError:
    return ModelError(f"the response is malformed ({clip(detail, 200)}).", retryable=True)


def _unfinished(content_type: str) -> ModelError:
    if "event" in content_type:
        return ModelError("the stream ended before the response was complete.", retryable=True)
    return ModelError(
        f"the server sent {content_type or 'something'} instead of a stream. "
        "Check the base URL, or pass stream=False.",
        retryable=True,
    )
