"""Telling middleware that a call waits, or that a reply has ended.

A notification goes into the outbox in the transaction that causes it, whoever runs that. No
workflow carries it, so it costs a reply nothing, and outlives a run that is terminated.
"""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial

from perdure.core.errors import ConfigurationError
from perdure.core.messages import Msg
from perdure.core.records.results import Result
from perdure.observability.log import log
from perdure.runtime.cancellation_guards import as_ordinary_failures
from perdure.runtime.reply_agents import context_of, listeners
from perdure.runtime.runtime import Runtime
from perdure.runtime.sweeper import body_of
from perdure.store import outbox
from perdure.store.documents import Notification, ReplyDetails
from perdure.store.outbox import OutboxEntry
from perdure.store.replies import lifecycle, message_queue
from perdure.store.transaction import StoredReply, Transaction

HOOK_SECONDS = 30.0
_TRIES_WITHOUT_LISTENER = 12

Hook = Callable[[], Awaitable[None]]


async def notify(rt: Runtime, entry: OutboxEntry) -> None:
    notification = body_of(entry, Notification)
    if (hooks := await _hooks(rt, notification)) is None:
        return  # its session has been deleted
    _, _, listener = entry.destination.partition(":")
    if hooks and not listener:
        untold = [name for name in hooks if name not in notification.delivered]
        await rt.fail_fast_store.write(outbox.split, entry, untold, rt.worker.task_queue)
    elif own := _hooks_of(listener, hooks):
        async with asyncio.timeout(HOOK_SECONDS):
            with as_ordinary_failures():
                for hook in own:
                    await hook()
    elif entry.failures < _TRIES_WITHOUT_LISTENER:  # in a rolling deploy, a peer may have it
        raise ConfigurationError("This worker has no middleware that listens for it.")
    else:
        log().warning("a notification is dropped, since its listener is gone", listener=listener)


def _hooks_of(listener: str, hooks: dict[str, Hook]) -> list[Hook]:
    """A deploy may have moved a listener. Then every one of its class is told."""
    if listener in hooks:
        return [hooks[listener]]
    kind = listener.partition(":")[2]
    return [hook for name, hook in hooks.items() if name.partition(":")[2] == kind]


async def _hooks(rt: Runtime, notification: Notification) -> dict[str, Hook] | None:
    """Each listener's hook, under a name that is the same on every worker."""
    if (found := await rt.fail_fast_store.read(_load, notification.reply_id)) is None:
        return None
    reply, details, result, unread = found
    agents, own = await rt.agents.as_far_as_known(reply, details), reply.as_ancestor()
    layers = listeners(agents)
    hooks: list[Hook]
    if call := notification.call:
        ctx = context_of([*reply.progress.ancestors, own][0], details)
        call = call.but(owner=details.owner, labels=details.labels, unread=unread)
        hooks = [partial(layer.on_waiting, ctx, call) for layer in layers]
    elif result and (own_layers := listeners(agents[-1:])):
        layers, ctx = own_layers, context_of(own, details)
        hooks = [partial(layer.after_reply_end, ctx, result) for layer in layers]
    else:  # a sub-agent's end is nothing to its ancestors' middleware
        return None if layers else {}
    names = (f"{position}:{type(layer).__name__}" for position, layer in enumerate(layers))
    return dict(zip(names, hooks, strict=True))


def _load(
    tx: Transaction, reply_id: str
) -> tuple[StoredReply, ReplyDetails, Result | None, list[Msg]] | None:
    if (reply := tx.find_reply(reply_id)) is None:
        return None
    unread = message_queue.unread(tx, reply.root_session)
    return reply, reply.details(), lifecycle.result_of(tx, reply_id), unread
