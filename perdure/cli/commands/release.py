"""`release`."""

from perdure.cli.process.clients import signalling
from perdure.cli.terminal.screen import err, out


async def release(session: str, as_json: bool) -> None:
    async with signalling() as client:
        host = (await client.session(session)).host
        await client.release(session)
    if as_json:
        out.json({"session": session, "released_from": host})
    elif host:
        err.say(f"Released from {host}. Its next tool call runs on any host, without those files.")
    else:
        err.say("The session is bound to no host.")
