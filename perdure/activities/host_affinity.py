"""Sending a session's tool calls to its host, or having them wait for it."""

from perdure.activities.runtime import Runtime
from perdure.contracts.internal import ActRequest, Elsewhere
from perdure.core.state import CallOutline
from perdure.log import log
from perdure.store import hosts


def host_queue(task_queue: str, host: str) -> str:
    """The one that only the workers of a host poll."""
    return f"{task_queue}@{host}"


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
