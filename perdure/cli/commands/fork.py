"""`fork`."""

from perdure.cli.process.clients import signalling
from perdure.cli.terminal.screen import command, err, out


async def fork(session: str, before: str | None, to: str | None, as_json: bool) -> None:
    async with signalling() as client:
        new = await client.fork(session, before=before, to=to)
    if as_json:
        out.json(new.model_dump())
        return
    out.say(new.id)
    chat, resume = command("chat", "APP", options=["-s", new.id]), command("resume", "APP", new.id)
    err.say(f"To go on: {chat}, or {resume}", style="dim")
