"""Starting a session's queued messages."""

from perdure.activities.open_and_close import check_store
from perdure.activities.runtime import Runtime
from perdure.contracts.internal import QueueRequest
from perdure.contracts.public import Start
from perdure.store import agent_registry, message_queue, sessions


async def start_queued(rt: Runtime, request: QueueRequest) -> bool:
    """Start the oldest queued message if the session is free. Returns whether any was queued.

    A reply that ends may put a steering message at the head of the queue. A head that was read
    before then would overtake it, so Temporal is asked first, and the store second.
    """
    check_store(rt, request.store)
    api, session = rt.api(), request.session
    is_busy = await api.open_run_once_settled(session) is not None
    if (message := await rt.store.read(message_queue.next_queued, session)) is None:
        return False
    if not is_busy:
        start = Start.model_validate(message.start).but(reply_id=message.reply_id)
        task_queue = message.task_queue or api.task_queue
        local = await rt.store.read(agent_registry.is_local, task_queue, start.agent)
        owner = await rt.store.read(sessions.owner_of, session)
        await api.start(session, start, task_queue, local=local, owner=owner)
    return True
