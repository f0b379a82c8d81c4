"""Sending a session's tool calls to its host, or having them wait for it."""

import asyncio
from contextlib import suppress

from perdure.contracts.internal import ActRequest, Elsewhere
from perdure.core.errors import StoreError
from perdure.core.state import CallOutline
from perdure.observability.log import log
from perdure.runtime.runtime import Runtime
from perdure.store import Store
from perdure.store.workers import hosts
from perdure.store.workers.workers import Registration

_POLL_SECONDS = 2.0


def host_queue(task_queue: str, host: str) -> str:
    """The task queue that only the workers of a host poll."""
    return f"{task_queue}@{host}"


async def resume_for_ever(store: Store, worker: Registration) -> None:
    """Let the calls that await this worker's host go on."""
    while worker.host:
        with suppress(StoreError):
            while await store.read(hosts.is_awaited, worker):
                await store.write(hosts.resume_some, worker)
        await asyncio.sleep(_POLL_SECONDS)


async def divert(rt: Runtime, request: ActRequest) -> CallOutline | Elsewhere | None:
    """What to tell the workflow, unless this worker is to go ahead with the call."""
    ids = (request.reply_id, request.call_id)
    match await rt.store.write(hosts.route, rt.store.locks, rt.worker, *ids):
        case None:
            return None
        case str(host):
            return Elsewhere(task_queue=host_queue(rt.worker.task_queue, host))
        case call:
            if call.awaits_host:
                log().warning("a call waits for its session's host", host=call.awaits_host)
            return call.outline()
