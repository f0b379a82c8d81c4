"""The chat page, and all that can be done to a conversation."""

import base64
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, suppress
from typing import Annotated, Any, Literal
from urllib.parse import quote

from fastapi import Query, Request, Response
from pydantic import BaseModel

from perdure import (
    DataBlock,
    DataSource,
    InputRefused,
    Msg,
    News,
    NotFound,
    ReplyInfo,
    SessionInfo,
    Snapshot,
    TextBlock,
)
from perdure import events as ev
from perdure.extending import clip, scrub
from perdure.gateway.access.inputs import digest, unsigned
from perdure.gateway.auth.authorisation import Act
from perdure.gateway.console.access import ConsoleAccess
from perdure.gateway.console.formats import element_id
from perdure.gateway.console.live import batches, live_page, on_news
from perdure.gateway.console.rendering import Values, link, render
from perdure.gateway.console.routing import Done, Posted, Visitor, console_router
from perdure.gateway.console.views.transcript import PICTURES, doubts_beside, files_of, parts_of
from perdure.gateway.service import service_of

router = console_router()

_PARTS, _CONVERSATIONS = 150, 40
_SECONDS_A_FRAME = 0.05
# These arrivals change more than the open reply's message, so they call for a new snapshot.
_BEYOND_A_DRAFT = (
    News,
    ev.UserMessage,
    ev.RequireUserConfirm,
    ev.RequireExternalExecution,
    ev.Handoff,
    ev.ReplyEnd,
)


class File(BaseModel):
    name: str
    media_type: str
    data: str


class MessageForm(BaseModel):
    """With no `session`, the message starts a conversation."""

    session: str
    key: str
    agent: str
    text: str
    files: tuple[File, ...] = ()
    on_busy: Literal["steer", "queue"] = "steer"


class Unread(BaseModel):
    text: str
    files: list[File]


class StoppedChat(Done):
    unread: list[Unread]
    """The messages that the agent will now never read, for the composer to take back."""


@router.get("/chat")
async def chat(
    request: Request,
    access: Visitor,
    session: str = "",
    offset: str = "0",
    shown: Annotated[int, Query(ge=1, le=100_000)] = _PARTS,
) -> Response:
    if session:
        await access.session(session)
    access.require_page("chat")
    # Base64 makes three bytes into four.
    most_bytes = service_of(request).client.limits.request_bytes * 3 // 4

    async def around() -> Values:
        page: Values = {"limit": _CONVERSATIONS, "offset": offset, "hidden": False}
        return {
            "conversations": await access.lists.sessions(owner=access.principal.id, **page),
            "agents": await access.agents.describe(live=False),
            "size": _CONVERSATIONS,
            "shown": shown,
            "most_bytes": most_bytes,
            "session": None,
        }

    async def conversation() -> AsyncGenerator[Values]:
        while True:
            news = access.lists.watch(session=session)
            beside = await around() | {"waiting": await access.count_tasks()}
            async with aclosing(_until_news(access, session, news)) as states:
                async for values in states:
                    yield beside | values

    states = conversation() if session else on_news(access, around)
    return await live_page(request, access, "chat.html", states)


async def _until_news(
    access: ConsoleAccess, session: str, news: AsyncIterator[News]
) -> AsyncGenerator[Values]:
    """One snapshot, again and again as the open reply's events extend it."""
    snapshot = await access.snapshot(session)
    info, draft = snapshot.session, snapshot.draft
    cards = [await access.card(call) for call in snapshot.pending]
    audits, replies = await access.audits(session), await access.replies(session)
    stop_reasons = {reply.id: reply.stop_reason for reply in replies}
    values = await _standing(access, snapshot, replies)
    sources: list[AsyncIterator[Any]] = [news]
    if draft:
        sources.append((await access.reply(session, info.reply_id)).events(snapshot.offset))

    async with aclosing(batches(*sources, rest=_SECONDS_A_FRAME)) as arrivals:
        await anext(arrivals)
        while True:
            yield values | {"parts": parts_of(snapshot, cards, audits, stop_reasons)}
            batch = await anext(arrivals)
            if not (draft and batch) or any(_is_beyond_a_draft(one, info) for one in batch):
                return
            for event in batch:
                draft.add(event)
            values["has_worker"] = True


def _is_beyond_a_draft(arrival: object, session: SessionInfo) -> bool:
    """A reply that goes to sleep or wakes makes no news, but its status changes."""
    suspends = isinstance(arrival, ev.Custom) and arrival.name in ("sleep", "awaiting_host")
    is_suspended = bool(session.wakes_at or session.awaits_host)
    return suspends or is_suspended or isinstance(arrival, _BEYOND_A_DRAFT)


async def _standing(access: ConsoleAccess, snapshot: Snapshot, replies: list[ReplyInfo]) -> Values:
    info = snapshot.session
    return {
        "session": info,
        "may_drive": access.may(Act.DRIVE, info) and not info.root,
        "may_erase": access.may(Act.ERASE, info),
        "dropped": snapshot.dropped,
        "doubts": doubts_beside(snapshot, await access.lists.unsettled(session=info.id)),
        "source": await _source_of_copy(access, info),
        "error": replies[-1].error if replies and info.finished_reason == "error" else None,
        "has_worker": info.status == "ended" or bool(await access.agents.describe(live=True)),
    }


async def _source_of_copy(access: ConsoleAccess, info: SessionInfo) -> SessionInfo | None:
    """The session of another owner of which this one is a fork."""
    if info.forked_from:
        with suppress(NotFound):
            source = await access.session(info.forked_from)
            return source if source.owner != info.owner else None
    return None


@router.get("/attachment")
async def attachment(access: Visitor, session: str, id: str) -> Response:
    file = next((one for one in files_of(await access.snapshot(session)) if one.id == id), None)
    if file is None or file.source.data is None:
        raise InputRefused("The session holds no such file.", code="no_such_message")
    is_picture = file.source.media_type in PICTURES
    disposition = "inline" if is_picture else "attachment"
    name = quote(scrub(file.name or "attachment"), safe="")
    headers = {
        "Content-Disposition": f"{disposition}; filename*=UTF-8''{name}",
        "Cache-Control": "private, max-age=300",
        "Vary": "Cookie",  # or the browser would show it to the next person who signs in
    }
    media_type = file.source.media_type if is_picture else "application/octet-stream"
    try:
        return Response(base64.b64decode(file.source.data), 200, headers, media_type)
    except ValueError:
        raise InputRefused("That file's data is not base64, so it cannot be opened.") from None


@router.post("/send")
async def send(access: Visitor, form: MessageForm) -> Done:
    files = [
        DataBlock(name=file.name, source=DataSource(media_type=file.media_type, data=file.data))
        for file in form.files
    ]
    # The key also names a new conversation, so that a repeat does not start a second.
    session = form.session or digest("", access.principal.id, "chat", form.key)
    title = clip(" ".join(form.text[:500].split()) or (files[0].name if files else "") or "", 80)
    await access.start(
        form.agent,
        _input(form.text, files),
        session=session,
        key=form.key,
        on_busy=form.on_busy,
        title=title or None,
    )
    return Done(go=None if form.session else link("chat", session=session))


@router.post("/reword")
async def reword(
    request: Request,
    access: Visitor,
    session: Posted,
    key: Posted,
    message: Posted,
    text: Posted,
    accepted: Posted = "",
) -> Done:
    """Go back to before a message, and send it again with another text."""
    snapshot = await access.snapshot(session)
    # The message is gone already if an earlier try got as far as the rewind.
    old = next((one for one in snapshot.history if one.id == message), None)
    files = [block for block in old.content if block.type == "data"] if old else []
    input = _input(text, files)
    await access.agents.check(snapshot.session.agent, snapshot.session)
    if old:
        if warning := await _warning(
            request, access, session, accepted, "Send again", before=old.id
        ):
            return warning
        await access.rewind(session, before=old.id)
    agent = (await access.session(session)).agent  # the rewind may have undone a handoff
    await access.start(agent, input, session=session, key=key)
    return Done()


@router.post("/stop")
async def stop(access: Visitor, session: Posted) -> StoppedChat:
    return StoppedChat(unread=[_as_draft(message) for message in await access.stop(session)])


@router.post("/regenerate")
async def regenerate(
    request: Request, access: Visitor, session: Posted, key: Posted, accepted: Posted = ""
) -> Done:
    if warning := await _warning(request, access, session, accepted, "Regenerate"):
        return warning
    await access.regenerate(session, key=key)
    return Done()


@router.post("/resume")
async def resume(access: Visitor, session: Posted, key: Posted) -> Done:
    await access.resume(session, key=key)
    return Done()


@router.post("/rename")
async def rename(access: Visitor, session: Posted, title: Posted) -> Done:
    await access.update(session, title=title.strip())
    return Done()


@router.post("/delete")
async def delete(access: Visitor, session: Posted) -> Done:
    await access.delete(session, stop=True)
    return Done(go="chat")


async def _warning(
    request: Request,
    access: ConsoleAccess,
    session: str,
    accepted: str,
    action: str,
    before: str | None = None,
) -> Done | None:
    """What to ask first, unless `accepted` is the mark of a warning about just these calls."""
    info = await access.session(session)
    if info.status != "ended" or not access.may(Act.DRIVE, info):
        return None  # the act itself is refused, with the reason
    calls = await access.would_drop(session, before)
    mark = element_id(*(call.ref for call in calls))
    if not calls or accepted == mark:
        return None
    html = render(request, "parts/dropping.html", {"calls": calls, "action": action})
    return Done(warning=html, accepted=mark)


def _as_draft(message: Msg) -> Unread:
    blocks = [block for block in message.content if block.type == "data"]
    files = [
        File(name=one.name or "attachment", media_type=one.source.media_type, data=one.source.data)
        for one in blocks
        if one.source.data is not None
    ]
    urls = [one.source.url for one in blocks if one.source.url]
    return Unread(text="\n".join(filter(None, [unsigned(message.text), *urls])), files=files)


def _input(text: str, files: list[DataBlock]) -> str | list[TextBlock | DataBlock]:
    if not (text.strip() or files):
        raise InputRefused("The message is empty. Write something, or attach a file.")
    return [*([TextBlock(text=text)] if text.strip() else []), *files] if files else text
