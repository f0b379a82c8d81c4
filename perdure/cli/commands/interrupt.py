"""`interrupt`."""

from perdure.cli.commands.answers import QUEUED
from perdure.cli.process.clients import find_reply, signalling
from perdure.cli.terminal import call_display, doubt_display
from perdure.cli.terminal.screen import err, out

_WORDS = {
    "idle": "The session has no open reply.",
    "queued": f"The interrupt is queued. {QUEUED}",
    "accepted": "Interrupted.",
}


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
        out.say(_WORDS[receipt])
        call_display.show_withdrawn(out, withdrawn)
        doubt_display.warn_of(err, unsettled)
