"""Getting an input to a session, whether it is free or busy."""

import asyncio
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

from perdure.client.reply import BRIEFLY
from perdure.contracts import Message, Signal, Start
from perdure.core.errors import InputRefused, ServerUnavailable, SessionBusy
from perdure.core.limits import fits_history
from perdure.core.record import Json, new_id
from perdure.dispatch import Dispatcher, preview
from perdure.store import answering, inbox, lifecycle, parcels, queries, registry
from perdure.store.inbox import Contents
from perdure.store.transaction import Transaction

OnBusy = Literal["refuse", "steer", "queue", "interrupt"]
_LONGEST_PAUSE = 0.5


@dataclass(frozen=True)
class Destination:
    """The reply that reads an input, and its run if that has just been started."""

    reply_id: str
    run_id: str | None = None


class Sending:
    def __init__(
        self,
        dispatcher: Dispatcher,
        agent: str,
        session: str,
        id: str,
        input: Any,
        contents: Contents,
    ) -> None:
        self._dispatcher, self._store = dispatcher, dispatcher.store
        self._agent, self._session, self._id = agent, session, id
        self._contents = contents
        self._input = input if isinstance(input, str) else [m.dump() for m in contents.messages]
        self._parcel = None if fits_history([self._input, contents.metadata]) else new_id()

    async def send(self, on_busy: OnBusy) -> Destination:
        known, has_queue, local = await self._store.read(self._survey)
        if known:
            return Destination(known)
        if self._parcel:
            await self._store.bulk.write(
                parcels.put, self._session, self._parcel, self._contents.dump()
            )
        start = Start(agent=self._agent, reply_id=self._id, store=self._store.id, **self._payload())
        while True:
            if not has_queue and (
                run_id := await self._dispatcher.start(self._session, start.compact(), local=local)
            ):
                return Destination(self._id, run_id)
            if on_busy == "steer" and (destination := await self._steer()):
                return destination
            known, has_queue, _ = await self._store.read(self._survey)
            if known or on_busy != "steer" or has_queue:
                break
        if self._parcel:
            await self._store.write(parcels.discard, self._session, self._parcel)
        if known:
            return Destination(known)
        if on_busy == "refuse":
            raise await self._refusal(has_queue)
        return await self._enqueue(interrupt=on_busy == "interrupt")

    def _payload(self) -> Json:
        if self._parcel:
            return {"input": preview(self._contents.messages), "parcel": self._parcel}
        return {"input": self._input, "metadata": self._contents.metadata or None}

    def _survey(self, tx: Transaction) -> tuple[str | None, bool, bool]:
        """Where this id went before; whether messages are queued; whether the agent is local."""
        if ledger := queries.find_reply(tx, self._id):
            lifecycle.check_owner(ledger, self._session)
        return (
            self._id if ledger else inbox.destination(tx, self._session, self._id),
            inbox.next_queued(tx, self._session) is not None,
            registry.is_local(tx, self._dispatcher.task_queue, self._agent),
        )

    async def _steer(self) -> Destination | None:
        """None if there turns out to be no open run, or it closes with the message unread."""
        run = await self._dispatcher.describe(self._session)
        if not (run and run.is_open):
            return None
        reader, _ = await self._dispatcher.reply_of(self._session, run)
        # It names no reply, since whichever is open when it arrives should read it.
        message = Message(id=self._id, answer_id=new_id(), agent=self._agent, **self._payload())
        payload = message.compact()
        if not await self._dispatcher.signal(self._session, Signal.MESSAGE, payload):
            return None
        deadline, pause = time.monotonic() + BRIEFLY, 0.005
        while time.monotonic() < deadline:
            await asyncio.sleep(pause := min(pause * 2, _LONGEST_PAUSE))
            if reply_id := await self._store.read(inbox.destination, self._session, self._id):
                return Destination(reply_id)
            verdict = await self._store.read(answering.find_verdict, reader, payload["answer_id"])
            if verdict and verdict.refusal:
                raise InputRefused(verdict.refusal)
            # Terminating or resetting a run can drop its signals. The id makes a repeat harmless.
            if pause == _LONGEST_PAUSE and not await self._may_be_open(run.id):
                return None
        return Destination(reader)

    async def _may_be_open(self, run_id: str) -> bool:
        with suppress(ServerUnavailable):
            return await self._dispatcher.is_open(self._session, run_id)
        return True

    async def _enqueue(self, *, interrupt: bool) -> Destination:
        holder = await self._dispatcher.holder(self._session) if interrupt else None
        if holder and holder[0] != self._id:
            await self._dispatcher.signal(self._session, Signal.INTERRUPT, {"reply_id": holder[0]})
        start = Start(agent=self._agent, input=preview(self._contents.messages)).compact()
        await self._store.write_durably(
            inbox.post, self._session, self._id, "queued", self._id, start, self._contents
        )
        # It is queued, so do not invite a retry. A reply's end or a reader also wakes the queue.
        with suppress(ServerUnavailable):
            await self._dispatcher.wake_queue(self._session)
        return Destination(self._id)

    async def _refusal(self, has_queue: bool) -> SessionBusy:
        if has_queue:  # in case whoever queued them died before saying so
            await self._dispatcher.wake_queue(self._session)
        work = "queued messages" if has_queue else "a reply"
        return SessionBusy(
            f"Session {self._session!r} is busy with {work}. Answer its pending calls, wait for "
            "it or interrupt it; or send with on_busy set to steer, queue or interrupt."
        )
