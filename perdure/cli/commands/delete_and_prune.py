"""`delete` and `prune`."""

from datetime import timedelta

from perdure.cli.process.clients import reading, signalling
from perdure.cli.process.exit_codes import Exit
from perdure.cli.terminal import doubt_display, prompts
from perdure.cli.terminal.screen import count, err, out
from perdure.core.errors import ConfigurationError, SessionBusy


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
    if as_json:
        out.json({"deleted": session})
    else:
        out.say(f"Deleted {session}.")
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
    if as_json:
        out.json({"pruned": pruned})
    else:
        out.say(f"Dropped the events of {count(pruned, 'reply', 'replies')}. Transcripts stay.")
