"""The client."""

import asyncio
import time
from collections.abc import Mapping, Sequence
from datetime import timedelta
from functools import partial
from typing import TYPE_CHECKING, Any, Self, get_args
from weakref import WeakSet

import temporalio.client

from perdure import settings
from perdure.client.connection import connect_temporal
from perdure.client.history_deletion import delete_histories
from perdure.client.reply import Reply
from perdure.contracts.public import OnBusy, PendingCall
from perdure.core.base_record import Json, new_id
from perdure.core.errors import InputRefused, NotFound, ServerUnavailable, SessionBusy
from perdure.core.inputs import count_parts, read_messages
from perdure.core.limits import Limits
from perdure.core.messages import DataBlock, Msg, TextBlock
from perdure.core.results import OutputT
from perdure.core.session_records import AgentInfo, CallAudit, Context, SessionInfo, WorkerInfo
from perdure.large_work import MANY_PARTS, off_loop_if
from perdure.log import log
from perdure.request_pacing import is_up
from perdure.store import Store, agent_registry, cleanup, message_queue, queries, workers
from perdure.store.message_queue import ReplyInput, Submission
from perdure.submit import submit
from perdure.temporal_api import OpenRun, TemporalApi

if TYPE_CHECKING:
    from perdure.agent import Agent

Input = str | Msg | Json | Sequence[str | TextBlock | DataBlock | Msg | Json] | None
_OVERLOAD_PATIENCE = 60.0


class Client:
    """Starts replies through Temporal, and reads them from the store. Make one with `connect`."""

    def __init__(self, api: TemporalApi, limits: Limits) -> None:
        self.temporal = api.temporal
        self.task_queue = api.task_queue
        self.limits = limits
        self.store_name = api.store.name
        """The store's address, without its password."""
        self._api, self._store = api, api.store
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

    async def start(
        self,
        agent: "str | Agent[OutputT]",
        input: Input = None,
        *,
        session: str | None = None,
        reply_id: str | None = None,
        metadata: Json | None = None,
        on_busy: OnBusy = "refuse",
    ) -> Reply[OutputT]:
        """Start a reply, and return it once a worker has opened it or none seems to be up.

        Args:
            session: The conversation to continue; by default a new one.
            reply_id: Makes this call idempotent: the same id returns the same reply.
            metadata: JSON for tools and middleware. The model does not see it.
            on_busy: If the session has an open reply: `refuse` this input, `steer` that reply
                with it, `queue` it for the next, or `interrupt` that reply and queue it.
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
            raise self._no_session(session)
        return self._handle(session, latest.id, latest.agent)

    async def interrupt(self, session: str) -> None:
        """Interrupt a session's open reply, if it has one."""
        try:
            reply = await self.reply(session)
        except NotFound:
            return
        await reply.interrupt()

    async def history(self, session: str) -> list[Msg]:
        """The whole transcript."""
        self.limits.check_id(session, "session id")
        return await self._store.bulk.read(queries.history, session)

    async def context(self, session: str) -> Context:
        """The summary and the messages that the model still sees."""
        self.limits.check_id(session, "session id")
        return await self._store.bulk.read(queries.context, session)

    async def calls(self, session: str) -> list[CallAudit]:
        """Every tool call of a session and its sub-agents, with who decided what and when."""
        self.limits.check_id(session, "session id")
        return await self._store.bulk.read(queries.audit, session)

    async def pending(self, session: str | None = None) -> list[PendingCall]:
        """The calls that wait for someone, oldest first, in one session or in all."""
        if session is not None:
            self.limits.check_id(session, "session id")
        return await self._store.bulk.read(queries.pending, session)

    async def session(self, id: str) -> SessionInfo:
        """One session, as the store has it."""
        self.limits.check_id(id, "session id")
        if (found := await self._store.read(queries.find_session, id)) is None:
            raise self._no_session(id)
        return found

    async def agents(self) -> list[AgentInfo]:
        """The agents that workers have registered on this client's task queue."""
        return await self._store.read(agent_registry.registered, self.task_queue)

    async def workers(self) -> list[WorkerInfo]:
        """The live workers on this client's task queue, oldest first."""
        return await self._store.read(workers.live, self._store.locks, self.task_queue)

    async def sessions(self, *, limit: int = 100, offset: int = 0) -> list[SessionInfo]:
        """A page of sessions, the one with the newest reply first."""
        if not (0 < limit < 2**31 and 0 <= offset < 2**31):
            raise InputRefused(
                f"limit is {limit} and offset {offset}. Give 1 or more and 0 or more."
            )
        return await self._store.bulk.read(queries.list_sessions, limit, offset)

    async def delete(self, session: str) -> None:
        """Erase an idle session and its sub-agents, from the store and from Temporal."""
        self.limits.check_id(session, "session id")
        if (latest := await self._store.read(queries.latest_reply, session)) is None:
            raise self._no_session(session)
        if latest.progress.ancestors:
            raise InputRefused(f"That is a sub-agent's. Delete {latest.root_session!r} instead.")
        await self._handle(session, latest.id, None)._monitor.end_if_lost()
        busy = SessionBusy(
            f"Session {session!r} has an open or queued reply. Interrupt it, then delete it."
        )
        if await self._store.read(message_queue.next_queued, session):
            raise busy
        if await self._api.open_run_once_settled(session):
            raise busy
        # If the store went first and Temporal then failed, nothing would say which histories are
        # left. So Temporal goes first, and a failed attempt can be repeated.
        await delete_histories(self._api, await self._store.read(cleanup.runs_of, session))
        if not await self._store.bulk.write(cleanup.erase, session):
            raise busy

    async def prune(self, older_than: timedelta | float) -> int:
        """Drop the events of replies that ended that long ago, and return how many replies."""
        age = older_than.total_seconds() if isinstance(older_than, timedelta) else older_than
        before, total = time.time() - age, 0
        while pruned := await self._store.bulk.write(cleanup.prune, before):
            total += pruned
        return total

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
                "and the served one runs. Give this one another name and serve it too, or pass "
                "what varies as metadata, for tools and middleware to read.",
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

    def _no_session(self, session: str) -> NotFound:
        return NotFound(
            f"There is no session {session!r} in {self._store.name}. "
            "`perdure sessions` lists those that there are."
        )
