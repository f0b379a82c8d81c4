"""The way in: the front page, signing in and out, and the static files."""

import json
import re
from pathlib import Path

from fastapi import Request, Response
from fastapi.responses import HTMLResponse, RedirectResponse
from fastapi.staticfiles import StaticFiles
from pydantic import BaseModel, ValidationError

from perdure import InputRefused
from perdure.gateway.auth.authentication import identify, unauthenticated
from perdure.gateway.console import cookie
from perdure.gateway.console.rendering import render
from perdure.gateway.console.routing import Done, Visitor, console_router
from perdure.gateway.http.json_response import JsonResponse
from perdure.gateway.http.problems import HttpError
from perdure.gateway.service import service_of

public, router = console_router(public=True), console_router()

_FILES = StaticFiles(directory=Path(__file__).parents[1] / "static")
# Anything else could lead to another site, which would then be trusted as the console.
_OWN_PAGE = re.compile(r"[a-z]+(\?\S*)?")
_MOST_BYTES = 64 * 1024


class SignIn(BaseModel):
    token: str
    next: str = ""


def sign_in_link(gateway_url: str, token: str) -> str:
    return f"{gateway_url}/sign-in#token={token}"


@router.get("/")
async def front_page(access: Visitor) -> Response:
    return RedirectResponse("inbox" if "sessions" in access.pages else access.pages[-1], 303)


@public.get("/sign-in")
async def sign_in_page(request: Request) -> Response:
    return HTMLResponse(render(request, "sign-in.html", {}))


@public.post("/sign-in")
async def sign_in(request: Request) -> Response:
    form = await _small_form(request)
    token, service = form.token.strip(), service_of(request)
    if not token:
        raise unauthenticated("Paste your token first.")
    async with service.outages.failing_fast():
        await identify(cookie.with_token(request, token), service.authenticate)
    response = JsonResponse(Done(go=form.next if _OWN_PAGE.fullmatch(form.next) else "./"))
    cookie.keep(request, response, token)
    return response


@public.post("/sign-out")
async def sign_out(request: Request) -> Response:
    cookie.keep(request, response := JsonResponse(Done(go="sign-in")), "")
    return response


@public.get("/static/{name}")
async def static_file(request: Request, name: str) -> Response:
    response = await _FILES.get_response(name, request.scope)
    response.headers["Cache-Control"] = "no-cache"  # so that an upgrade shows at once
    return response


async def _small_form(request: Request) -> SignIn:
    """Anyone may send this body, so only a little of it is read."""
    body = b""
    async for chunk in request.stream():
        if len(body := body + chunk) > _MOST_BYTES:
            raise HttpError(413, "limit_exceeded", "That is too long to be a token.")
    try:
        return SignIn.model_validate(json.loads(body))
    except ValidationError:
        raise InputRefused("The form is malformed. Send an object with a token.") from None
    except (ValueError, RecursionError):
        raise HttpError(400, "bad_request", "The body is not JSON.") from None
