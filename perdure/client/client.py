"""The client."""

import asyncio
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import timedelta
from functools import partial
from typing import TYPE_CHECKING, Any, Self, get_args
from weakref import WeakSet

import temporalio.client
from pydantic import BaseModel

from perdure import settings
from perdure.client.connection import connect_temporal
from perdure.client.history_deletion import delete_histories
from perdure.client.reply import Reply
from perdure.client.tokens import TokenKeeper
from perdure.contracts.public import OnBusy
from perdure.core.base_record import Json, new_id
from perdure.core.errors import (
    InputRefused,
    NotFound,
    ServerUnavailable,
    StoreUnavailable,
    UnknownAgent,
)
from perdure.core.inputs import count_parts, read_messages
from perdure.core.limits import Limits
from perdure.core.messages import DataBlock, Msg, TextBlock
from perdure.core.results import OutputT
from perdure.core.session_details import Labels, SessionDetails, read_details
from perdure.core.session_records import SessionInfo
from perdure.importing import HistoryFormat, read_history
from perdure.large_work import MANY_PARTS, off_loop_if
from perdure.log import log
from perdure.request_pacing import is_up
from perdure.store import (
    Store,
    cleanup,
    forks,
    message_queue,
    queries,
    sessions,
)
from perdure.store.documents import Origin
from perdure.store.message_queue import ReplyInput, Submission
from perdure.store.sessions import busy
from perdure.submit import submit
from perdure.temporal_api import OpenRun, TemporalApi, id_taken, unreachable

if TYPE_CHECKING:
    from perdure.agent import Agent

Input = str | Msg | Json | Sequence[str | TextBlock | DataBlock | Msg | Json] | None
_OVERLOAD_PATIENCE = 60.0
_HEALTH_SECONDS = 3.0


class Client(TokenKeeper):
    """Starts replies through Temporal, and reads them from the store. Make one with `connect`."""

    def __init__(self, api: TemporalApi, limits: Limits) -> None:
        super().__init__(api.store, api.task_queue, limits)
        self.temporal = api.temporal
        self._api = api
        self._output_types: dict[str, Any] = {}
        self._served: list[Mapping[str, Agent]] = []
        """The agents of each worker that runs on this client and its task queue."""
        self._compared: WeakSet[Agent] = WeakSet()

    @classmethod
    async def connect(
        cls,
        temporal: temporalio.client.Client | str | None = None,
        *,
        store: str | None = None,
        task_queue: str | None = None,
        home: settings.Directory | None = None,
        limits: Limits | None = None,
        lazy: bool = False,
    ) -> Self:
        """Connect. Whatever is not given comes from the environment.

        Args:
            temporal: A Temporal client of your own, or an address.
            store: `sqlite:///PATH` or `postgresql://...`.
            home: The folder of the embedded server and the default store.
            lazy: Reach Temporal only when it is needed. Reading from the store does not need it.
        """
        limits = limits or settings.limits()
        if not isinstance(temporal, temporalio.client.Client):
            temporal = await connect_temporal(temporal, home, lazy=lazy)
        opened = await Store.open(settings.store_address(store, home))
        api = TemporalApi(temporal, settings.task_queue(task_queue), opened, _OVERLOAD_PATIENCE)
        return cls(api, limits)

    async def close(self) -> None:
        await self._store.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def check_health(self) -> None:
        """Raise `StoreUnavailable` or `ServerUnavailable` unless both answer within seconds."""
        try:
            async with asyncio.timeout(_HEALTH_SECONDS):
                await self._store.with_patience(0.5).read(queries.find_reply, "")
        except TimeoutError:
            raise StoreUnavailable(
                f"The store {self.store_name} does not answer. Check that it is up and reachable."
            ) from None
        if not await is_up(self.temporal):
            address = self.temporal.service_client.config.target_host
            raise unreachable(address, self.temporal.namespace, RuntimeError("it does not answer"))

    async def start(
        self,
        agent: "str | Agent[OutputT]",
        input: Input = None,
        *,
        session: str | None = None,
        reply_id: str | None = None,
        metadata: Json | None = None,
        on_busy: OnBusy = "refuse",
        owner: str | None = None,
        labels: Labels | None = None,
        title: str | None = None,
    ) -> Reply[OutputT]:
        """Start a reply, and return it once a worker has opened it or none seems to be up.

        Args:
            session: The conversation to continue; by default a new one.
            reply_id: Makes this call idempotent: the same id returns the same reply.
            metadata: JSON for tools and middleware. The model does not see it.
            on_busy: If the session has an open reply: `refuse` this input, `steer` that reply
                with it, `queue` it for the next, or `interrupt` that reply and queue it.
            owner: Whose session it is. A session's first start sets this, its `labels` and its
                `title`. A later one may not name another owner.
        """
        name = self._name_of(agent)
        reply_id = new_id() if reply_id is None else reply_id
        session = reply_id if session is None else session
        self.limits.check_id(reply_id, "reply_id")
        self.limits.check_id(session, "session id")
        if on_busy not in get_args(OnBusy):
            raise InputRefused(f"on_busy is {on_busy!r}. Use {', '.join(get_args(OnBusy))}.")
        if not isinstance(metadata, dict | None):
            raise InputRefused(f"metadata is a {type(metadata).__name__}. Give a dict.")
        self.limits.check_json(metadata, "the metadata")
        read = partial(read_messages, input, self.limits)
        messages = await off_loop_if(count_parts(input) > MANY_PARTS, read)
        reply_input = ReplyInput(messages=messages, metadata=metadata or {})
        if on_busy == "steer" and not reply_input.messages:
            raise InputRefused("There is no input to steer with. Give one.")
        if (details := read_details(self.limits, owner, labels, title)) != SessionDetails():
            if session != reply_id:
                await self._check_not_taken(session)
            await self._store.write(sessions.ensure, session, details, agent=name)

        submission = Submission(
            session=session,
            id=reply_id,
            reply_input=reply_input,
            on_busy=on_busy,
            text=input if isinstance(input, str) else None,
            reply_id=reply_id,
            agent=name,
            task_queue=self.task_queue,
        )
        try:
            sent = await submit(self._api, submission)
        except ServerUnavailable as error:
            error.session, error.reply_id = session, reply_id
            raise
        reply = self._handle(session, sent.reply_id, name, sent.run_id)
        if sent.run_id:
            await reply._await_opening()
        return reply

    async def reply(self, session: str, reply_id: str | None = None) -> Reply:
        """A session's open or latest reply, or the one with the given id."""
        self.limits.check_id(session, "session id")
        if reply_id is not None:
            return await self._reply_by_id(session, reply_id)
        latest = await self._store.read(queries.latest_reply, session)
        if latest is None or latest.ended_at:  # a newer one may still be waiting for a worker
            run = await self._open_run(session)
            if run and not (latest and latest.id == run.reply_id):
                return self._handle(session, run.reply_id, None, run.first_run_id)
        if latest is None:
            await self.session(session)
            raise NotFound(
                f"Session {session!r} has no reply yet. Send it a message, or resume it."
            )
        return self._handle(session, latest.id, latest.agent)

    async def interrupt(self, session: str) -> None:
        """Interrupt a session's open reply, if it has one."""
        try:
            reply = await self.reply(session)
        except NotFound:
            return
        await reply.interrupt()

    async def ensure_session(
        self,
        session: str,
        *,
        owner: str | None = None,
        labels: Labels | None = None,
        title: str | None = None,
    ) -> SessionInfo:
        """A session, made as a first start would make it if it is new.

        Raises:
            InputRefused: If it has another owner, or is new and its id is another workflow's.
        """
        self.limits.check_id(session, "session id")
        details = read_details(self.limits, owner, labels, title)
        await self._check_not_taken(session)
        await self._store.write(sessions.ensure, session, details)
        return await self.session(session)

    async def update_session(
        self,
        id: str,
        *,
        title: str | None = None,
        labels: Labels | None = None,
        hidden: bool | None = None,
    ) -> SessionInfo:
        """Set whichever is given. `labels` replaces all of them."""
        self.limits.check_id(id, "session id")
        details = read_details(self.limits, None, labels, title)
        new_labels = None if labels is None else details.labels
        hidden = None if hidden is None else bool(hidden)
        await self._store.write(sessions.change, id, title, new_labels, hidden)
        return await self.session(id)

    async def fork(
        self, session: str, *, before: str | None = None, to: str | None = None
    ) -> SessionInfo:
        """A new session with the conversation as it was. What its calls have done still stands.

        Args:
            before: The id of the first message to leave out, or of a call in the first such turn.
            to: The id of the new session.
        """
        self.limits.check_id(session, "session id")
        if to is not None:
            self.limits.check_id(to, "session id")
            await self._check_not_taken(to)
        return await self._store.bulk.write(forks.fork, session, _position(before), to or new_id())

    async def rewind(self, session: str, *, before: str) -> SessionInfo:
        """Like `fork`, in place. Returns a new session that keeps the conversation as it was."""
        await self._check_idle(session)
        return await self._store.bulk.write(forks.rewind, session, _position(before) or "")

    async def regenerate(
        self, session: str, *, agent: "str | Agent | None" = None, reply_id: str | None = None
    ) -> Reply:
        """Drop the last reply, and do it again from the same input.

        Args:
            agent: By default, the one that the session had last.
            reply_id: Makes this call idempotent, as for `start`.
        """
        if repeated := await self._started_before(session, reply_id):
            return repeated
        await self._check_idle(session)
        origin, _ = await self._store.read(forks.what_to_start, session)
        await self._check_served(self._agent_to_go_on(session, origin, agent))
        await self._store.bulk.write(forks.drop_last_reply, session, reply_id)
        origin, _ = await self._store.read(forks.what_to_start, session)
        name = self._agent_to_go_on(session, origin, agent)
        return await self.start(name, session=session, reply_id=reply_id, metadata=origin.metadata)

    async def resume(
        self, session: str, *, agent: "str | Agent | None" = None, reply_id: str | None = None
    ) -> Reply:
        """Carry the work on after an error, an interrupt or a limit, or from a fork or a rewind."""
        if repeated := await self._started_before(session, reply_id):
            return repeated
        self.limits.check_id(session, "session id")
        origin, has_completed = await self._store.read(forks.what_to_start, session)
        if has_completed:
            raise InputRefused(
                f"The last reply of session {session!r} has completed, so there is nothing to "
                "resume. Send it a message, or regenerate that reply.",
                code="nothing_to_resume",
            )
        name = self._agent_to_go_on(session, origin, agent)
        return await self.start(name, session=session, reply_id=reply_id, metadata=origin.metadata)

    async def import_history(
        self,
        session: str,
        messages: Sequence[Msg | Mapping[str, Any] | BaseModel],
        *,
        format: HistoryFormat = "perdure",
        agent: "str | Agent | None" = None,
        owner: str | None = None,
        labels: Labels | None = None,
        title: str | None = None,
    ) -> SessionInfo:
        """Fill a new session with a conversation from elsewhere. Nothing is run.

        Args:
            format: `perdure`, as `history` gives it; `openai` (Chat Completions); or `anthropic`.
            agent: The one that `regenerate` and `resume` go on with.
        """
        self.limits.check_id(session, "session id")
        details = read_details(self.limits, owner, labels, title)
        name = None if agent is None else self._name_of(agent)
        read = await asyncio.to_thread(read_history, messages, format, self.limits)
        await self._check_not_taken(session)
        return await self._store.bulk.write(forks.import_history, session, read, details, name)

    async def delete(self, session: str) -> None:
        """Erase an idle session and its sub-agents, from the store and from Temporal."""
        if root := (await self.session(session)).root:
            raise InputRefused(f"That is a sub-agent's. Delete {root!r} instead.", code="sub_agent")
        await self._check_idle(session)
        # If the store went first and Temporal then failed, nothing would say which histories are
        # left. So Temporal goes first, and a failed attempt can be repeated.
        await delete_histories(self._api, await self._store.read(cleanup.runs_of, session))
        if not await self._store.bulk.write(cleanup.erase, session):
            raise busy(session)

    async def prune(self, older_than: timedelta | float) -> int:
        """Drop the events of replies that ended that long ago, and return how many replies."""
        age = older_than.total_seconds() if isinstance(older_than, timedelta) else older_than
        before, total = time.time() - age, 0
        while pruned := await self._store.bulk.write(cleanup.prune, before):
            total += pruned
        return total

    async def _check_idle(self, session: str) -> None:
        self.limits.check_id(session, "session id")
        if latest := await self._store.read(queries.latest_reply, session):
            await self._handle(session, latest.id, None)._monitor.end_if_lost()
        has_queue = await self._store.read(message_queue.next_queued, session)
        if has_queue or await self._api.open_run_once_settled(session):
            raise busy(session)

    async def _started_before(self, session: str, reply_id: str | None) -> Reply | None:
        if reply_id is not None:
            with suppress(NotFound):
                return await self.reply(session, reply_id)
        return None

    async def _check_not_taken(self, session: str) -> None:
        """A start that sets no owner makes no row until a worker opens its reply.

        Whoever made the row meanwhile would get that sender's conversation, so Temporal is asked.
        """

        async def has_row() -> bool:
            return await self._store.read(sessions.exists, session)

        run = None if await has_row() else await self._api.describe(session)
        if run and not run.is_reply:
            raise id_taken(session)
        if run and run.is_open and not await has_row():
            raise busy(session)

    async def _check_served(self, agent: str) -> None:
        known = [one.name for one in await self.agents(live=False)]
        if known and agent not in known:
            raise UnknownAgent(
                f"There is no agent {agent!r}: workers on queue {self.task_queue!r} have served "
                f"{', '.join(known)}. Choose one of those."
            )

    def _agent_to_go_on(self, session: str, origin: Origin, given: "str | Agent | None") -> str:
        if given is None and not origin.agent:
            raise InputRefused(f"Session {session!r} has had no agent yet. Give one as agent=.")
        return origin.agent if given is None else self._name_of(given)

    def _name_of(self, agent: Any) -> str:
        if isinstance(agent, str):
            self.limits.check_id(agent, "agent name")
            return agent
        if not hasattr(agent, "output_type"):
            kind = type(agent).__name__
            raise InputRefused(
                f"A value of type {kind} is not an agent. Give an Agent, or its name."
            )
        self._warn_if_not_served(agent)
        self._output_types[agent.name] = agent.output_type
        return str(agent.name)

    def _warn_if_not_served(self, agent: "Agent") -> None:
        """Only an agent's name is sent, so the settings of the object that was given are lost."""
        served = [agents[agent.name] for agents in self._served if agent.name in agents]
        if not served or agent in served or agent in self._compared:
            return
        self._compared.add(agent)
        if differences := served[0].differences(agent):
            log().warning(
                f"The Agent given to start differs from the {agent.name!r} that the worker serves, "
                "and the served one runs. To vary it for each reply, give the served one a "
                "configure function. Or give this one another name, and serve it too.",
                differences=differences,
            )

    def _handle(self, session: str, id: str, agent: str | None, run_id: str | None = None) -> Reply:
        output_type = self._output_types.get(agent or "")
        return Reply(self._api, self.limits, session, id, run_id, output_type)

    async def _reply_by_id(self, session: str, reply_id: str) -> Reply:
        self.limits.check_id(reply_id, "reply_id")
        reply, is_queued = await self._store.read(queries.locate, session, reply_id)
        if reply and reply.session == session:
            return self._handle(session, reply_id, reply.agent)
        if is_queued:
            return self._handle(session, reply_id, None)
        if (run := await self._open_run(session)) and run.reply_id == reply_id:
            return self._handle(session, reply_id, None, run.first_run_id)
        raise NotFound(f"Session {session!r} has no reply {reply_id!r}. Its history has their ids.")

    async def _open_run(self, session: str) -> OpenRun | None:
        try:
            async with asyncio.timeout(2):
                run = await self._api.describe(session)
        except (ServerUnavailable, TimeoutError):
            # If the server is down, what the store knows is still worth having. If it is only
            # slow, an interrupt must not miss a reply that no worker has opened yet.
            return await self._api.open_run(session) if await is_up(self.temporal) else None
        # From here an outage is raised: there is a newer reply, so the store's is the wrong one.
        return await self._api.identify(session, run) if run and run.is_open else None


def _position(before: object) -> str | None:
    if not isinstance(before, str | None):
        raise InputRefused(f"before is a {type(before).__name__}. Give a message's or a call's id.")
    return before
