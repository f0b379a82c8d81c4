"""A round of a batch: starting items as places come free, stopping them, and finding lost ones."""

import asyncio
import time

from temporalio import activity

from perdure.activities.open_and_close import check_store
from perdure.contracts.internal import BatchRequest, Dispatched
from perdure.core.errors import InputRefused, SessionBusy
from perdure.core.messages import Msg, as_plain_text
from perdure.core.records.batch_records import BatchInfo, BatchProgress
from perdure.observability.log import log
from perdure.runtime.runtime import Runtime
from perdure.runtime.step import WorkerStopping
from perdure.runtime.sweeper import NotOver
from perdure.store import changes
from perdure.store.jobs import batch_items, batches
from perdure.store.jobs.batch_items import DueWork, ItemRun, Launch
from perdure.store.outbox import OutboxEntry
from perdure.store.reads import queries
from perdure.store.replies import lifecycle
from perdure.store.replies.message_queue import ReplyInput, Submission
from perdure.store.restores import continuity
from perdure.temporal.api import TemporalApi, batch_workflow_id
from perdure.temporal.restores.witness import is_temporal_older
from perdure.temporal.submit import submit

# A round is a local activity, so that it holds none of the slots that its items need. It ends
# before its workflow task would have to be renewed.
_ROUND_SECONDS = 3.0
_LEAST_PAUSE, _POLL_SECONDS = 0.02, 0.1


async def dispatch(rt: Runtime, request: BatchRequest) -> Dispatched:
    check_store(rt, request.store)
    api, deadline = rt.api, time.monotonic() + _ROUND_SECONDS
    if (found := await api.store.read(batches.find, request.batch)) is None:
        return Dispatched(progress=BatchProgress())  # it has ended, and been deleted
    batch, is_thorough = found[0], True
    with api.store.changes.watch(changes.ITEMS) as change:
        while True:
            if activity.is_worker_shutdown():
                raise WorkerStopping
            due = await api.store.read(batch_items.due_work, batch, is_thorough)
            await _do(api, batch, due)
            if (is_thorough and not due.has_more) or time.monotonic() > deadline:
                progress = await api.store.bulk.read(batches.progress, batch.id)
                has_more = due.has_more or not is_thorough
                return Dispatched(progress=progress, has_more=has_more, is_watched=True)
            # Once the queue is empty, that may be because the batch has been cancelled.
            is_thorough = bool(due.to_stop) or not due.has_queue
            await asyncio.sleep(_LEAST_PAUSE)  # items that end together then start others together
            await change.wait_at_most(0 if due.can_start or is_thorough else _POLL_SECONDS)


async def see_to_batch(rt: Runtime, entry: OutboxEntry) -> None:
    """Wake the batch's workflow when it has work, which may be only to finish.

    The entry stays until the batch has ended, in case that workflow or an item is terminated.
    """
    api, store = rt.api, rt.fail_fast_store
    if (found := await store.read(batches.find, entry.session)) is None:
        return
    batch, task_queue = found
    due = await store.read(batch_items.due_work, batch, True)
    await _do(api, batch, DueWork(False, [], due.to_check, False))
    is_done = await store.read(batch_items.is_done, batch.id)
    is_open = await api.is_open(batch_workflow_id(batch.id, store.id))
    if is_open if is_done else due.has_more or not is_open:
        # After a restore, a workflow that is closed or gone shows that its items may have run.
        if not (is_open or rt.guard.is_sure_of(await store.read(continuity.footing))):
            raise NotOver(0.1)
        await api.wake_batch(batch.id, task_queue)
    if not is_done:
        raise NotOver


async def _do(api: TemporalApi, batch: BatchInfo, due: DueWork) -> None:
    if due.can_start:
        launches = await api.store.write(batch_items.claim, batch)
        await asyncio.gather(*(_start(api, launch) for launch in launches))
        await api.store.write(batch_items.note_started, [one.attempt for one in launches])
    if due.to_stop or due.to_check:
        await asyncio.gather(*(_stop(api, attempt) for attempt in due.to_stop))
        for attempt in due.to_check:
            await _end_if_lost(api, attempt)
        await api.store.write(batch_items.note_checked, due.to_check, due.to_stop)


async def _start(api: TemporalApi, launch: Launch) -> None:
    attempt = launch.attempt
    try:
        if launch.messages is None:
            raise InputRefused("Its input was deleted with its session.")
        messages = [Msg.model_validate(message) for message in launch.messages]
        submission = Submission(
            session=attempt.session,
            id=attempt.reply_id,
            reply_input=ReplyInput(messages=messages, metadata={}),
            on_busy="refuse",
            text=as_plain_text(messages),
            reply_id=attempt.reply_id,
            agent=launch.agent,
            task_queue=api.task_queue,
            is_background=True,
        )
        await submit(api, submission)
    except SessionBusy:
        pass  # someone has resumed it by hand, and the end of that reply settles it
    except InputRefused as error:
        log().warning("an item of a batch cannot start", item=attempt.session, error=str(error))
        await api.store.write(batch_items.give_up, attempt)


async def _stop(api: TemporalApi, attempt: ItemRun) -> None:
    if run := await api.open_run(attempt.session):
        await api.interrupt(attempt.session, run.reply_id)
    else:
        await _end_if_lost(api, attempt)


async def _end_if_lost(api: TemporalApi, attempt: ItemRun) -> None:
    """The store goes first, or a reply that began between the two looks would be taken for lost."""
    reply = await api.store.read(queries.latest_reply, attempt.session)
    if await api.is_open(attempt.session) or await is_temporal_older(api):
        return
    if reply and reply.ended_at is None:
        await api.store.write(lifecycle.close_orphan, reply.id)
    await api.store.write(batch_items.give_up, attempt)
