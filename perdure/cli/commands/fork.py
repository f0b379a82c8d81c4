"""`fork`."""

from perdure.cli.process.clients import signalling
from perdure.cli.terminal import call_display
from perdure.cli.terminal.screen import command, err, out
from perdure.cli.terminal.user_input import signature
from perdure.core.text import clip


async def fork(
    session: str, before: str | None, to: str | None, owner: str | None, as_json: bool
) -> None:
    async with signalling() as client:
        source, title = await client.session(session), None
        if source.owner is not None and owner is None:
            # Otherwise what the operator writes next would show in the owner's chats, as theirs.
            # The prefix keeps the fork from a user of the gateway who has the operator's name.
            owner = f"cli:{signature(None) or 'operator'}"
            title = f"Fork of {source.owner}'s chat: {source.title or source.id}"
            title = clip(title, client.limits.title_bytes - len("…".encode()))
        new = await client.fork(session, before=before, to=to, owner=owner, title=title)
        dropped = (await client.snapshot(new.id)).dropped
    if as_json:
        out.json(new.model_dump())
        return
    out.say(new.id)
    for effect in dropped:
        call_display.show_earlier(err, effect, new.id)
    chat, resume = command("chat", "APP", options=["-s", new.id]), command("resume", "APP", new.id)
    err.say(f"To go on: {chat}, or {resume}", style="dim")
