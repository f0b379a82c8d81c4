"""Starting a session's queued messages, one after another."""

from perdure.activities.open_and_close import check_store
from perdure.contracts.internal import QueueRequest
from perdure.contracts.public import Start
from perdure.runtime.runtime import Runtime
from perdure.runtime.sweeper import NotOver
from perdure.store.outbox import OutboxEntry
from perdure.store.replies import message_queue
from perdure.store.transaction import Transaction
from perdure.store.workers import agent_registry


async def see_to_queue(rt: Runtime, entry: OutboxEntry) -> None:
    """A reply's end renews this entry. It also stays, in case that reply's run is terminated."""
    if await start_next(rt, entry.session):
        raise NotOver


async def start_next(rt: Runtime, session: str) -> bool:
    """Start the oldest queued message if the session is free. Returns whether any was queued.

    A reply that ends may put a steering message at the head of the queue. A head that was read
    before then would overtake it, so Temporal is asked first, and the store second.
    """
    api, store = rt.api, rt.fail_fast_store
    is_busy = await api.open_run_once_settled(session) is not None
    if (message := await store.read(message_queue.next_queued, session)) is None:
        return False
    if not is_busy:
        start = Start.model_validate(message.start).but(reply_id=message.reply_id)
        task_queue = message.task_queue or api.task_queue
        local = await store.read(agent_registry.is_local, task_queue, start.agent)
        owner = await store.read(Transaction.session_column, session, "owner")
        await api.start(session, start, task_queue, local=local, owner=owner)
    return True


async def take_queue_over(rt: Runtime, request: QueueRequest) -> bool:
    """For a `QueueWorkflow` that an earlier release left open. The answer lets it finish."""
    check_store(rt, request.store)
    await rt.fail_fast_store.write(message_queue.remind_of_queue, request.session)
    return False
