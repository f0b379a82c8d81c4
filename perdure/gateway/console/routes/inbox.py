"""The inbox, one call's own page, what has been decided, and answering."""

from collections.abc import Sequence
from functools import partial
from typing import Literal

from fastapi import Request, Response
from fastapi.responses import HTMLResponse
from pydantic import ConfigDict

from perdure.client.reply import Receipt
from perdure.contracts.public import PendingCall
from perdure.core.base_record import Record
from perdure.core.errors import InputRefused
from perdure.core.messages import Msg
from perdure.gateway.console.access import ConsoleAccess
from perdure.gateway.console.live import live_page, on_news
from perdure.gateway.console.rendering import Values, render
from perdure.gateway.console.routes.filters import Filters, Offset
from perdure.gateway.console.routing import Done, Visitor, console_router
from perdure.gateway.console.views.calls import Card, parsed, said_before
from perdure.gateway.console.views.input_form import read_form
from perdure.gateway.console.views.status import last_decision
from perdure.gateway.json_response import JsonResponse
from perdure.gateway.service import service_of
from perdure.tools.validation.time_limit import run_check

router = console_router()

_PAGE = 20
# How far back to look for what was said before a call.
_BLOCKS_BEFORE = 30
_QUEUED = "Your answer is saved. It takes effect as soon as a worker is running."


class OfCall(Record):
    session: str
    call: str
    version: int


class Answer(OfCall):
    verdict: Literal[
        "approve", "remember", "rerun", "deny", "reply", "success", "error", "did", "did-not"
    ]
    text: str = ""
    rerun: int | None = None


class Edit(OfCall):
    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, str]


def card_of(access: ConsoleAccess, call: PendingCall, said: Sequence[Msg] = ()) -> Card:
    return Card(call, access.may_answer(call), access.may_amend(call), said)


@router.get("/inbox")
async def inbox(
    request: Request, access: Visitor, filters: Filters, offset: Offset = 0
) -> Response:
    cards: dict[tuple[str, str, int], Card] = {}

    async def read() -> Values:
        nonlocal cards
        calls = await access.lists.pending(answerable=True, limit=_PAGE, offset=offset, **filters)
        keyed = {(call.session, call.id, call.version): call for call in calls}
        cards = {
            key: cards.get(key) or await _in_context(access, one) for key, one in keyed.items()
        }
        total = await access.count_waiting(**filters)
        return {"cards": cards.values(), "total": total, "offset": offset, "size": _PAGE}

    return await live_page(request, access, "inbox.html", on_news(access, read))


@router.get("/decided")
async def decided(
    request: Request, access: Visitor, filters: Filters, offset: Offset = 0
) -> Response:
    async def read() -> Values:
        calls = await access.answered(limit=_PAGE + 1, offset=offset, **filters)
        return {"calls": calls, "offset": offset, "size": _PAGE}

    return await live_page(request, access, "decided.html", on_news(access, read))


@router.get("/call")
async def one_call(request: Request, access: Visitor, session: str, id: str) -> Response:
    async def read() -> Values:
        if call := await _waiting(access, session, id):
            return {"card": await _in_context(access, call), "answered": None}
        if answered := (await access.answered_in(session)).get(id):
            return {"card": None, "answered": answered}
        raise InputRefused("No call of that id waits, or has waited.", code="no_such_call")

    return await live_page(request, access, "call.html", on_news(access, read, session=session))


@router.get("/outcome")
async def outcome(
    request: Request, access: Visitor, session: str, id: str, version: int = 0
) -> Response:
    """How one wait of a call ended, or no content if it goes on."""
    if (call := await _waiting(access, session, id)) and call.version == version:
        return Response(status_code=204)
    answered = (await access.answered_in(session)).get(id)
    decision = answered and last_decision(answered)
    values = {"decision": decision, "call": answered}
    return HTMLResponse(render(request, "parts/outcome.html", values))


@router.post("/answer")
async def answer(access: Visitor, form: Answer) -> Done:
    about, note = (form.session, form.call), form.text.strip()
    confirm = partial(access.confirm, *about, version=form.version)
    submit = partial(access.submit, *about, version=form.version)
    match form.verdict:
        case "approve" | "remember" | "rerun":
            receipt = await confirm(remember=form.verdict == "remember", rerun=form.rerun)
        case "deny":
            receipt = await access.deny(*about, reason=note or None, version=form.version)
        case "reply" if not note:
            raise InputRefused("The answer is empty. Write one, or choose an option.")
        case "reply":
            receipt = await submit(form.text)
        case "success" | "error":
            receipt = await submit(form.text, state=form.verdict)
        case "did":
            receipt = await submit(f"A person checked: it took effect. {note}".strip())
        case "did-not":
            said = f"A person checked: it did not take effect. {note}".strip()
            receipt = await submit(said, state="error")
    return _done(receipt)


@router.post("/approve-edited")
async def approve_edited(request: Request, access: Visitor, form: Edit) -> Response:
    call = await _waiting(access, form.session, form.call)
    limits = service_of(request).client.limits
    edited = None
    # Whatever else is wrong, `confirm` refuses below with the reason.
    if call and access.may_amend(call) and call.version == form.version:
        input, typed = parsed(call.input) or {}, form.model_extra or {}
        check = partial(read_form, call.input_schema or {}, input, typed, limits)
        edited, errors = await run_check(check, limits, size=sum(map(len, typed.values())))
        if errors:
            detail = errors.pop("", "Nothing has been approved yet. Correct the marked fields.")
            return JsonResponse({"detail": detail, "errors": errors}, 422)
    receipt = await access.confirm(
        form.session, form.call, input=edited or {}, version=form.version
    )
    return JsonResponse(_done(receipt))


async def _waiting(access: ConsoleAccess, session: str, id: str) -> PendingCall | None:
    return next((call for call in await access.waiting(session) if call.id == id), None)


async def _in_context(access: ConsoleAccess, call: PendingCall) -> Card:
    latest = await access.latest_messages(call.session, _BLOCKS_BEFORE)
    return card_of(access, call, said_before(latest))


def _done(receipt: Receipt) -> Done:
    return Done(say=_QUEUED if receipt == "queued" else None)
