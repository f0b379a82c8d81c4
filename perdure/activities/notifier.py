"""Delivering notifications to middleware, beside the replies that they are about.

A notification is stored in the transaction that makes its call wait or ends its reply, whoever runs
that. No workflow carries it, so it costs a reply nothing, and outlives a run that is terminated.
"""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial
from random import random
from typing import Any

from perdure.activities.cancellation_guards import as_ordinary_failures
from perdure.activities.reply_agents import ReplyAgents, context_of
from perdure.agent import Agent
from perdure.core.errors import ConfigurationError, StoreError
from perdure.core.messages import Msg
from perdure.core.state import with_jitter
from perdure.log import log
from perdure.middleware import Middleware
from perdure.redaction import describe
from perdure.store import Store, lifecycle, message_queue, notifications
from perdure.store.attempts import FATAL_DEATHS
from perdure.store.documents import ReplyDetails
from perdure.store.notifications import Delivery
from perdure.store.transaction import StoredReply, Transaction

_POLL_SECONDS = 1.0
_AT_ONCE = 100
_HOOK_SECONDS = 30.0
_FIRST_RETRY, _LONGEST_RETRY = 0.5, 300.0
_TRIES_WITHOUT_LISTENER = 12
Hook = Callable[[], Awaitable[None]]


def listeners(agents: Sequence[Agent]) -> list[Middleware]:
    """The middleware of these agents that wants notifications, each once."""
    layers = {id(layer): layer for agent in agents for layer in agent.middleware}
    return [
        layer
        for layer in layers.values()
        if getattr(layer.on_waiting, "__func__", None) is not Middleware.on_waiting
    ]


class Notifier:
    def __init__(self, store: Store, agents: ReplyAgents, worker_id: str, setup: float) -> None:
        self._store, self._agents, self._worker_id = store, agents, worker_id
        self._longest_delivery = setup + 2 * _HOOK_SECONDS
        self._has_news = asyncio.Event()
        self._running: set[asyncio.Task[None]] = set()

    def wake(self) -> None:
        self._has_news.set()

    async def deliver_for_ever(self) -> None:
        try:
            while True:
                self._has_news.clear()
                with suppress(StoreError):
                    await self._start_those_due()
                with suppress(TimeoutError):
                    async with asyncio.timeout(_POLL_SECONDS):
                        await self._has_news.wait()
        finally:  # once this worker has left, its peers take these over
            for task in (running := list(self._running)):
                task.cancel()
            await asyncio.gather(*running, return_exceptions=True)

    async def _start_those_due(self) -> None:
        queue, room = self._agents.task_queue, _AT_ONCE - len(self._running)
        if not (room and await self._store.read(notifications.any_due, queue)):
            return
        for delivery in await self._store.write(
            notifications.take, queue, self._worker_id, room, self._longest_delivery
        ):
            self._running.add(task := asyncio.create_task(self._deliver(delivery)))
            task.add_done_callback(self._forget)

    def _forget(self, task: asyncio.Task[None]) -> None:
        self._running.discard(task)
        self.wake()

    async def _deliver(self, delivery: Delivery) -> None:
        notification = delivery.notification
        if notification.unfinished_runs > FATAL_DEATHS:
            log().error(
                f"A notification was given up, since {FATAL_DEATHS} workers in a row were lost "
                "while they delivered it. Look for what in on_waiting ends the process.",
                reply_id=delivery.reply_id,
            )
            errors: dict[str, Exception | None] = {}
        else:
            errors = await self._run_hooks(delivery)
        with suppress(StoreError):  # it comes due again
            if not (failed := [error for error in errors.values() if error]):
                await self._store.write(notifications.finish, delivery.id)
                return
            delay = min(_FIRST_RETRY * 2 ** min(notification.failures, 20), _LONGEST_RETRY)
            log().warning(
                "notification failed, and is retried",
                error=describe(failed[0]),
                reply_id=delivery.reply_id,
            )
            delivered = (*notification.delivered, *(key for key in errors if not errors[key]))
            later = notification.but(
                delivered=delivered, failures=notification.failures + 1, unfinished_runs=0
            )
            again = Delivery(delivery.id, delivery.reply_id, later)
            await self._store.write(notifications.postpone, again, with_jitter(delay, random()))

    async def _run_hooks(self, delivery: Delivery) -> dict[str, Exception | None]:
        """How it went with each. They run side by side, so one that is down holds up no other."""
        try:
            hooks = await self._hooks(delivery)
        except Exception as error:
            return {"": error}
        due = {key: hooks[key] for key in hooks if key not in delivery.notification.delivered}
        return dict(zip(due, await asyncio.gather(*map(_run, due.values())), strict=True))

    async def _hooks(self, delivery: Delivery) -> dict[str, Hook]:
        if (found := await self._store.read(_load, delivery.reply_id)) is None:
            return {}  # its session has been deleted
        reply, details, result, unread = found
        agents = await self._agents.as_far_as_known(reply, details)
        # In a rolling deploy, this worker may be one that lacks the middleware.
        if not listeners(agents) and delivery.notification.failures < _TRIES_WITHOUT_LISTENER:
            raise ConfigurationError("This worker has no middleware that listens for it.")
        own = reply.as_ancestor()
        hooks: list[Hook]
        if call := delivery.notification.call:
            ctx = context_of([*reply.progress.ancestors, own][0], details)
            call = call.but(owner=details.owner, labels=details.labels, unread=unread)
            layers = listeners(agents)
            hooks = [partial(layer.on_waiting, ctx, call) for layer in layers]
        else:
            layers = listeners(agents[-1:])
            ctx = context_of(own, details)
            hooks = [partial(layer._after_reply_end, ctx, result) for layer in layers]
        keys = (f"{position}:{type(layer).__name__}" for position, layer in enumerate(layers))
        return dict(zip(keys, hooks, strict=True))


def _load(
    tx: Transaction, reply_id: str
) -> tuple[StoredReply, ReplyDetails, Any, list[Msg]] | None:
    if (reply := tx.find_reply(reply_id)) is None:
        return None
    unread = message_queue.unread(tx, reply.root_session)
    return reply, reply.details(), lifecycle.result_of(tx, reply_id), unread


async def _run(hook: Hook) -> Exception | None:
    try:
        async with asyncio.timeout(_HOOK_SECONDS):
            with as_ordinary_failures():
                await hook()
    except Exception as error:
        return error
    return None
