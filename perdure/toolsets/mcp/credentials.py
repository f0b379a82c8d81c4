"""An HTTP server's credentials: putting them on each request, and keeping them out of logs."""

import asyncio
import inspect
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable, Iterator, Mapping
from contextlib import aclosing
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit

import httpx2

from perdure import ConfigurationError
from perdure.extending import CREDENTIAL_NAME, describe, keep_renewed_secret, keep_secret

Headers = Mapping[str, str] | Callable[[], Mapping[str, str] | Awaitable[Mapping[str, str]]]


class CredentialsFailed(httpx2.RequestError):
    """The user's `headers` or `auth` raised.

    Any other class of exception would make the SDK drop the connection, and every call on it.
    """


class Credentials(httpx2.Auth):
    """The URL's user, the headers and the user's `Auth`, as one flow."""

    def __init__(self, url: str, headers: Headers | None, auth: httpx2.Auth | None) -> None:
        if auth is not None and not hasattr(auth, "async_auth_flow"):
            raise ConfigurationError(
                f"auth is a {type(auth).__name__}. Give an httpx Auth, or put a token in headers."
            )
        self._headers = headers if callable(headers) else _checked(headers or {})
        parts = urlsplit(url)
        fixed = () if callable(self._headers) else self._headers.values()
        query = [value for _, value in parse_qsl(parts.query)]
        for secret in _forms([parts.username, parts.password, parts.query, *query, *fixed]):
            keep_secret(secret)
        # A client that is given an `Auth` no longer looks for a user in the URL.
        if auth is None and (parts.username or parts.password):
            auth = httpx2.BasicAuth(unquote(parts.username or ""), unquote(parts.password or ""))
        self._auth = auth or httpx2.Auth()

    async def async_auth_flow(
        self, request: httpx2.Request
    ) -> AsyncGenerator[httpx2.Request, httpx2.Response]:
        try:
            request.headers.update(await self._current_headers())
            public = {*request.headers.values(), *request.url.params.values()}
            async with aclosing(self._auth.async_auth_flow(request)) as flow:
                step = await anext(flow)
                while True:
                    _mask(_secrets_of(step, public, is_to_server=step is request))
                    step = await flow.asend((yield await _sendable(step)))
        except StopAsyncIteration:
            return
        except Exception as error:
            raise CredentialsFailed(f"getting its credentials raised {describe(error)}") from None

    async def _current_headers(self) -> Mapping[str, str]:
        if not callable(self._headers):
            return self._headers
        # A plain function may block while it fetches a token.
        is_async = inspect.iscoroutinefunction(self._headers)
        given = self._headers() if is_async else await asyncio.to_thread(self._headers)
        headers = _checked(await given if inspect.isawaitable(given) else given)
        _mask(headers.values())
        return headers


def _checked(headers: Any) -> dict[str, str]:
    try:
        checked = dict(headers)
    except (TypeError, ValueError):
        raise ConfigurationError(
            f"The headers of an MCP server are a {type(headers).__name__}. Give a dict."
        ) from None
    if not all(isinstance(value, str) and value.isprintable() for value in checked.values()):
        raise ConfigurationError("A header of an MCP server is not one line of text. Mend it.")
    return checked


def _secrets_of(request: httpx2.Request, public: set[str], *, is_to_server: bool) -> list[str]:
    """What an `Auth` has added to the server's request, or the credentials of one of its own."""
    fields = [*request.headers.items(), *request.url.params.items()]
    return [
        value
        for name, value in fields
        if value not in public and (is_to_server or CREDENTIAL_NAME.search(name))
    ]


def _mask(values: Iterable[str]) -> None:
    for secret in _forms(values):
        keep_renewed_secret(secret)


def _forms(values: Iterable[str | None]) -> Iterator[str]:
    """An error may quote a value as it is, unescaped, or without a scheme such as `Bearer`."""
    for value in filter(None, values):
        yield from (value, unquote(value), value.rpartition(" ")[2])


async def _sendable(request: Any) -> httpx2.Request:
    """An `Auth` that was written for `httpx` asks for tokens with that package's requests."""
    if isinstance(request, httpx2.Request):
        return request
    body = await request.aread()
    return httpx2.Request(
        request.method, str(request.url), headers=request.headers.raw, content=body
    )
