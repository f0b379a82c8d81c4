"""`pending`, `sessions` and `events`."""

import json
from collections.abc import Awaitable, Callable
from typing import TypeVar

from perdure.cli.process.clients import NoStore, reading
from perdure.cli.terminal import call_display
from perdure.cli.terminal.screen import err, exact, local_time, out
from perdure.client import Client
from perdure.contracts.public import PendingCall
from perdure.core.events import Event

T = TypeVar("T")


async def pending(session: str | None, as_json: bool) -> None:
    waiting: list[PendingCall]
    if session is None:
        waiting = await _list(lambda client: client.pending(), "No call is waiting.")
    else:
        async with reading() as client:
            await client.session(session)
            if not (waiting := await client.pending(session)):
                err.say("No call of that session is waiting.")
    if as_json:
        out.json([call.model_dump() for call in waiting])
        return
    for call in waiting:
        if call is not waiting[0]:
            out.line()
        call_display.show_waiting(out, call)
        call_display.show_answers(out, call)


async def sessions(limit: int, offset: int, as_json: bool) -> None:
    page = await _list(
        lambda c: c.sessions(limit=limit + 1, offset=offset), "There are no sessions."
    )
    if as_json:
        out.json([session.model_dump() for session in page[:limit]])
    elif page:
        out.table(
            ["SESSION", "AGENT", "STATUS", "LAST REPLY"],
            (
                [s.id, s.agent, s.finished_reason or s.status, local_time(s.updated_at)]
                for s in page[:limit]
            ),
        )
    if len(page) > limit:
        err.say(f"There are more: add --offset {offset + limit}.", style="dim")


async def _list(fetch: Callable[[Client], Awaitable[list[T]]], if_empty: str) -> list[T]:
    """Where there is no store, there is nothing to list, and that is no error."""
    try:
        async with reading() as client:
            if items := await fetch(client):
                return items
        err.say(if_empty)
    except NoStore as absence:
        err.say(str(absence))
    return []


async def events(
    session: str, reply_id: str | None, after: int, follow: bool, as_json: bool
) -> None:
    async with reading() as client:
        if reply_id is None and not follow:
            reply_id = (await client.session(session)).reply_id
        reply = await client.reply(session, reply_id)
        last = None if follow else (await reply.status()).offset or 0
        if last is not None and after >= last:
            return
        async for event in reply.events(after):
            if as_json:
                out.json(event.dump(), indent=None)
            else:
                _show_event(event)
            if event.offset == last:
                return


def _show_event(event: Event) -> None:
    fields = event.model_dump(
        exclude={"type", "reply_id", "offset", "created_at"}, exclude_none=True
    )
    details = "".join(f" {k}={json.dumps(v, ensure_ascii=False)}" for k, v in fields.items())
    time = event.created_at.astimezone().time().isoformat("milliseconds")
    out.say((f"{event.offset:>4} {time} ", "dim"), (event.type, "bold"), exact(details))
