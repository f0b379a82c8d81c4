"""`approve`, `deny`, `submit`, `settle` and `interrupt`."""

import asyncio
from contextlib import suppress

from perdure.cli.process.clients import find_reply, reading, signalling
from perdure.cli.process.exit_codes import Exit
from perdure.cli.terminal import call_display, doubt_display
from perdure.cli.terminal.screen import err, out, report
from perdure.cli.terminal.user_input import signature
from perdure.client import Client, Reply
from perdure.contracts.public import PendingCall, Status
from perdure.core.base_record import Json
from perdure.core.errors import InputRefused
from perdure.core.events import ToolResultStart

_INTERRUPT_WORDS = {
    "idle": "The session has no open reply.",
    "queued": "The interrupt is queued. It takes effect when a worker runs.",
    "accepted": "Interrupted.",
}
# An approved call may wait long for a rate limit or a host, and `approve` does not stay for that.
_START_SECONDS = 10


async def approve(
    session: str, call_id: str, terms: Json, version: int | None, by: str | None, as_json: bool
) -> Exit:
    async with signalling() as client:
        reply = await client.reply(session)
        status = await reply.status()
        if (call := _find(status, call_id)) and version is None:
            if call.held_by or call.unread:
                raise _look_first(call, "has more to it than its input", "version_needed")
            version = call.version
        try:
            answer = terms | {"confirmed": True, "version": version}
            await _send(reply, call_id, answer, by)
        except InputRefused as refusal:
            if refusal.code == "call_changed" and (call := _find(await reply.status(), call_id)):
                raise _look_first(call, "has changed since you saw it", refusal.code) from None
            raise
        await _until_started(reply, call_id, status.offset or 0)
        overruled = await _why_overruled(client, session, call_id)
    denied = f"Approved {call_id}, but it was denied and did not run. {overruled}"
    words = denied if overruled else f"Approved {call_id}."
    report(as_json, _receipt(reply, call_id) | {"overruled": overruled}, words)
    return Exit.REFUSED if overruled else Exit.OK


async def deny(session: str, call_id: str, terms: Json, by: str | None, as_json: bool) -> None:
    async with signalling() as client:
        reply = await client.reply(session)
        await _send(reply, call_id, terms | {"confirmed": False}, by)
        report(as_json, _receipt(reply, call_id), f"Denied {call_id}.")
        doubt_display.warn_of(err, await client.unsettled(session, is_waiting=False))


async def submit(
    session: str, call_id: str, output: str, state: str, by: str | None, as_json: bool
) -> None:
    async with signalling() as client:
        reply = await client.reply(session)
        if (call := _find(await reply.status(), call_id)) and call.is_question:
            output = call_display.chosen(call, output)
        await _send(reply, call_id, {"output": output, "state": state}, by)
    report(as_json, _receipt(reply, call_id), f"Submitted the result of {call_id}.")


async def settle(
    session: str, call_id: str, happened: bool, output: str | None, by: str | None, as_json: bool
) -> None:
    async with reading() as client:
        call = await client.settle(
            session, call_id, happened=happened, output=output, by=signature(by)
        )
    words = f"Settled: {call.name} {call.id} {call_display.happening(happened)}."
    report(as_json, {"session": session} | call.model_dump(), words)


async def interrupt(session: str, everything: bool, as_json: bool) -> None:
    async with signalling() as client:
        reply, receipt = await find_reply(client, session), "idle"
        was_open = reply is not None and await reply.status() != "ended"
        withdrawn = await client.stop(session) if everything else []
        if reply and was_open:
            if not everything:
                await reply.interrupt()
            receipt = "accepted" if await reply.status() == "ended" else "queued"
        unsettled = await client.unsettled(session, is_waiting=False)
    if as_json:
        out.json(
            {"session": session, "reply_id": reply.id if reply else "", "receipt": receipt}
            | {"withdrawn": [message.dump() for message in withdrawn]}
            | {"unsettled": [call.model_dump() for call in unsettled]}
        )
    else:
        out.say(_INTERRUPT_WORDS[receipt])
        call_display.show_withdrawn(out, withdrawn)
        doubt_display.warn_of(err, unsettled)


def _find(status: Status, call_id: str) -> PendingCall | None:
    return next((call for call in status.pending if call.id == call_id), None)


def _look_first(call: PendingCall, why: str, code: str) -> InputRefused:
    """Show the call as it is now, and return the refusal to approve it unseen."""
    call_display.show_waiting(err, call)
    call_display.show_answers(err, call)
    return InputRefused(
        f"Call {call.id!r} {why}, so it is not approved. Read it above. "
        f"If it should still run, approve it with --version {call.version}.",
        code=code,
    )


async def _send(reply: Reply, call_id: str, answer: Json, by: str | None) -> None:
    await reply.answer([answer | {"call_id": call_id, "by": signature(by)}])


async def _until_started(reply: Reply, call_id: str, offset: int) -> None:
    """Deny rules are judged again just before a call starts, so only then is an approval final."""
    with suppress(TimeoutError):
        async with asyncio.timeout(_START_SECONDS):
            async for event in reply.events(offset, until="parked"):
                if isinstance(event, ToolResultStart) and event.tool_call_id == call_id:
                    return


async def _why_overruled(client: Client, session: str, call_id: str) -> str | None:
    return next(
        (call.overruled for call in await client.calls(session) if call.id == call_id), None
    )


def _receipt(reply: Reply, call_id: str) -> Json:
    """Only an answer that names roles can be queued, and these commands name none."""
    ids = {"session": reply.session, "reply_id": reply.id, "call_id": call_id}
    return ids | {"receipt": "accepted"}
