"""What a user does with a client, of a release or of today, so it uses only the released API.

Run as a module, it takes the steps that its arguments name, and prints what it can then read.
"""

import asyncio
import json
import sys

import perdure
from tests.compatibility.upgrade.app import HAS_DEPS

# Each session shows one state in which an upgrade may find a reply. These are their agents.
OPEN = {
    "asking": "cashier",
    "external": "notary",
    "queued": "cashier",
    "steered": "cashier",
    "delegating": "manager",
    "local": "local",
    "typed": "typed",
}
FINISHED = "finished"
LONG_MESSAGE = "word " * 1400


class User:
    def __init__(self, client, prefix):
        self.client, self._prefix = client, prefix

    def session(self, name):
        return f"{self._prefix}-{name}"

    async def begin(self):
        """Leave a reply parked in each of the open sessions, and one session finished."""
        await asyncio.gather(self._converse(), *map(self._park, OPEN, OPEN.values()))
        await self._send("queued", "cashier", "Next.", on_busy="queue")
        await self._send("steered", "cashier", "Hurry.", on_busy="steer")

    async def fall_into_doubt(self):
        names = ["reporting", "asking", *["closing"] * HAS_DEPS]
        await asyncio.gather(*(self._park(name, name) for name in names))

    async def finish(self):
        """Answer every waiting call, go on with the finished session, and wait for all to end."""
        await asyncio.gather(*map(self._answer, OPEN))
        await (await self.reply("queued", "Next.")).result()
        await (await self._send(FINISHED, "forgetful", "Again.")).result()

    async def read(self):
        """All that the store has, by session."""
        return {info.id: await self._read(info) for info in await self.client.sessions()}

    async def reply(self, name, text="Go."):
        return await self.client.reply(self.session(name), self._reply_id(name, text))

    async def _park(self, name, agent):
        reply = await self._send(name, agent, "Go.")
        assert await reply.wait() == "parked"
        return reply

    async def _converse(self):
        reply = await self._park(FINISHED, "forgetful")
        await reply.confirm("call_2", input={"cents": 3}, by="editor")
        await reply.result()
        await (await self._send(FINISHED, "forgetful", LONG_MESSAGE)).result()

    async def _answer(self, name):
        reply = await self.reply(name)
        [waiting] = await self.client.pending(reply.session)
        if waiting.state == "submitted":
            await reply.submit(waiting.id, "signed")
        else:
            await reply.confirm(waiting.id)
        await reply.result()

    def _send(self, name, agent, text, **options):
        ids = {"session": self.session(name), "reply_id": self._reply_id(name, text)}
        return self.client.start(agent, text, metadata={"customer": name}, **ids, **options)

    def _reply_id(self, name, text):
        return f"{self.session(name)}-{text[:4]}"

    async def _read(self, info):
        history = await self.client.history(info.id)
        replies = [message.id for message in history if message.role == "assistant"]
        return {
            "info": info.dump(),
            "history": [message.dump() for message in history],
            "context": (await self.client.context(info.id)).dump(),
            "calls": [call.dump() for call in await self.client.calls(info.id)],
            "pending": [call.dump() for call in await self.client.pending(info.id)],
            "events": {id: await self._events_so_far(info.id, id) for id in replies},
        }

    async def _events_so_far(self, session, reply_id):
        reply = await self.client.reply(session, reply_id)
        events, last = [], (await reply.status()).offset
        async for event in reply.events():
            events.append(event.dump())
            if event.offset == last:
                break
        return events


async def main(prefix, *steps):
    async with await perdure.Client.connect() as client:
        print("connected", flush=True)
        await asyncio.to_thread(sys.stdin.read)
        user = User(client, prefix)
        for step in steps:
            await getattr(user, step)()
        print(json.dumps({"package": perdure.__file__, "read": await user.read()}))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
