"""`fork`, `release`, `delete` and `prune`."""

from datetime import timedelta

from perdure.cli.process.clients import reading, signalling
from perdure.cli.process.exit_codes import Exit
from perdure.cli.terminal import call_display, doubt_display, prompts
from perdure.cli.terminal.screen import command, count, err, out, report
from perdure.cli.terminal.user_input import signature
from perdure.core.errors import ConfigurationError, SessionBusy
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
    call_display.show_earlier(err, dropped, new.id)
    chat, resume = command("chat", "APP", options=["-s", new.id]), command("resume", "APP", new.id)
    err.say(f"To go on: {chat}, or {resume}", style="dim")


async def release(session: str, as_json: bool) -> None:
    async with signalling() as client:
        host = (await client.session(session)).host
        await client.release(session)
    released = f"Released from {host}. Its next tool call runs on any host, without those files."
    words = released if host else "The session is bound to no host."
    report(as_json, {"session": session, "released_from": host}, words, err)


async def delete(session: str, yes: bool, stop: bool, as_json: bool) -> Exit:
    async with signalling() as client:
        await client.session(session)
        for call in await client.unsettled(session):  # nothing will list it afterwards
            doubt_display.show_unsettled(err, call)
        if not (yes or await _is_sure(session)):
            err.say("Nothing was deleted.")
            return Exit.FAILED
        try:
            await client.delete(session, stop=stop)
        except SessionBusy:
            if stop:
                raise
            raise SessionBusy(
                f"Session {session!r} has an open or queued reply. Add --stop to end that first."
            ) from None
    report(as_json, {"deleted": session}, f"Deleted {session}.")
    return Exit.OK


async def _is_sure(session: str) -> bool:
    if not prompts.can_ask():
        raise ConfigurationError("There is no terminal to ask at. Add --yes to delete the session.")
    choices = {"yes": "Erase its transcript, events and Temporal history.", "no": "Keep it."}
    try:
        return await prompts.choose(f"Erase {session} for good?", choices) == "yes"
    except (prompts.CtrlC, EOFError):
        return False


async def prune(older_than: timedelta, as_json: bool) -> None:
    async with reading() as client:
        pruned = await client.prune(older_than)
    words = f"Dropped the events of {count(pruned, 'reply', 'replies')}. Transcripts stay."
    report(as_json, {"pruned": pruned}, words)
