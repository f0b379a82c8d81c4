"""The cookie that holds a token, and the check that no other site makes use of it."""

from urllib.parse import quote, unquote, urlsplit

from fastapi import Request, Response

from perdure.gateway.http.problems import HttpError

# A browser drops a larger cookie without a word.
_MOST_BYTES = 4000


def with_token(request: Request, token: str) -> Request:
    """The request as if it had the token in its header, where every way to authenticate looks."""
    others = [header for header in request.scope["headers"] if header[0] != b"authorization"]
    bearer = (b"authorization", b"Bearer " + token.encode(errors="replace"))
    return Request({**request.scope, "headers": [*others, bearer]}, request.receive)


def signed_in(request: Request) -> Request:
    token = request.cookies.get(_name(request))
    return with_token(request, unquote(token)) if token else request


def keep(request: Request, response: Response, token: str) -> None:
    """An empty token takes the cookie away."""
    if len(value := quote(token, safe="")) > _MOST_BYTES:
        detail = f"The token is too long for a cookie. Use one of up to {_MOST_BYTES} bytes."
        raise HttpError(413, "limit_exceeded", detail)
    response.set_cookie(
        _name(request),
        value,
        max_age=None if token else 0,
        path=None,  # the browser takes the folder of this URL, which is where the gateway is
        secure=request.headers.get("origin", request.url.scheme).startswith("https"),
        httponly=True,
        samesite="lax",  # with `strict`, a link from a notification would arrive signed out
    )


def check_same_origin(request: Request) -> None:
    """Refuse a request from any page but the console's own, even one of the API's `origins`."""
    headers = request.headers
    if site := headers.get("sec-fetch-site"):
        is_own = site == "same-origin"
    else:  # over plain HTTP, a browser sends that header only to its own machine
        is_own = urlsplit(headers.get("origin", "")).netloc == headers.get("host")
    if not is_own:
        detail = "The request does not come from the console's own page. Programs use /v1."
        raise HttpError(403, "forbidden", detail)


def _name(request: Request) -> str:
    """All ports of a host share their cookies, and each may have a console of its own."""
    return f"perdure_{request.url.port or 'token'}"
