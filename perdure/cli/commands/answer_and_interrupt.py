"""`approve`, `deny`, `submit` and `interrupt`."""

from perdure.cli.process.clients import find_reply, signalling
from perdure.cli.terminal.call_display import chosen
from perdure.cli.terminal.screen import out
from perdure.cli.terminal.user_input import signature
from perdure.core.base_record import Json

_QUEUED = "It takes effect when a worker runs."


async def send(
    session: str, call_id: str, answer: Json, by: str | None, done: str, as_json: bool
) -> None:
    async with signalling() as client:
        reply = await client.reply(session)
        for call in (await reply.status()).pending:
            if call.id == call_id and call.is_question and "output" in answer:
                answer = answer | {"output": chosen(call, answer["output"])}
        receipt = await reply.answer([answer | {"call_id": call_id, "by": signature(by)}])
    if as_json:
        out.json({"session": session, "reply_id": reply.id, "call_id": call_id, "receipt": receipt})
    elif receipt == "accepted":
        out.say(f"{done} {call_id}.")
    else:
        out.say(f"The answer to {call_id} is queued. {_QUEUED}")


async def interrupt(session: str, as_json: bool) -> None:
    async with signalling() as client:
        reply = await find_reply(client, session)
        if reply is None or await reply.status() == "ended":
            receipt, words = "idle", "The session has no open reply."
        else:
            await reply.interrupt()
            receipt, words = "queued", f"The interrupt is queued. {_QUEUED}"
            if await reply.status() == "ended":
                receipt, words = "accepted", "Interrupted."
    if as_json:
        out.json({"session": session, "reply_id": reply.id if reply else "", "receipt": receipt})
    else:
        out.say(words)
