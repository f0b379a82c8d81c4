"""A round of a batch: starting items as places come free, stopping them, and finding lost ones."""

import asyncio
import time

from temporalio import activity

from perdure.activities.open_and_close import check_store
from perdure.activities.runtime import Runtime
from perdure.activities.step_ownership import WorkerStopping
from perdure.contracts.internal import BatchRequest, Dispatched
from perdure.core.batch_records import BatchInfo, BatchProgress
from perdure.core.errors import InputRefused, SessionBusy
from perdure.core.messages import Msg, as_plain_text
from perdure.log import log
from perdure.store import batch_items, batches, lifecycle, queries
from perdure.store.batch_items import Attempt, Chores, Launch
from perdure.store.message_queue import ReplyInput, Submission
from perdure.submit import submit
from perdure.temporal_api import TemporalApi

# A round is a local activity, so that it holds none of the slots that its items need. It ends
# before its workflow task would have to be renewed.
_ROUND_SECONDS = 3.0
_FIRST_POLL, _LONGEST_POLL = 0.02, 0.25


async def dispatch(rt: Runtime, request: BatchRequest) -> Dispatched:
    check_store(rt, request.store)
    api, deadline = rt.api(), time.monotonic() + _ROUND_SECONDS
    if (found := await api.store.read(batches.find, request.batch)) is None:
        return Dispatched(progress=BatchProgress())  # it has ended, and been deleted
    batch, pause, is_thorough = found[0], _FIRST_POLL, True
    while True:
        if activity.is_worker_shutdown():
            raise WorkerStopping
        chores = await api.store.read(batch_items.chores, batch, is_thorough)
        await _do(api, batch, chores)
        has_more = chores.has_queue or chores.can_start or bool(chores.to_stop)
        if (is_thorough and not has_more) or time.monotonic() > deadline:
            progress = await api.store.bulk.read(batches.progress, batch.id)
            return Dispatched(progress=progress, has_more=has_more or not is_thorough)
        # Once the queue is empty, that may be because the batch has been cancelled.
        is_thorough = bool(chores.to_stop) or not chores.has_queue
        pause = _FIRST_POLL if chores.can_start else min(pause * 1.5, _LONGEST_POLL)
        await asyncio.sleep(pause)


async def _do(api: TemporalApi, batch: BatchInfo, chores: Chores) -> None:
    if chores.can_start:
        launches = await api.store.write(batch_items.claim, batch)
        await asyncio.gather(*(_start(api, launch) for launch in launches))
        await api.store.write(batch_items.note_started, [one.attempt for one in launches])
    if chores.to_stop or chores.to_check:
        await asyncio.gather(*(_stop(api, attempt) for attempt in chores.to_stop))
        for attempt in chores.to_check:
            await _end_if_lost(api, attempt)
        await api.store.write(batch_items.note_checked, chores.to_check, chores.to_stop)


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


async def _stop(api: TemporalApi, attempt: Attempt) -> None:
    if run := await api.open_run(attempt.session):
        await api.interrupt(attempt.session, run.reply_id, "")
    else:
        await _end_if_lost(api, attempt)


async def _end_if_lost(api: TemporalApi, attempt: Attempt) -> None:
    """The store goes first, or a reply that began between the two looks would be taken for lost."""
    reply = await api.store.read(queries.latest_reply, attempt.session)
    if await api.is_open(attempt.session):
        return
    if reply and reply.ended_at is None:
        await api.store.write(lifecycle.close_orphan, reply.id)
    await api.store.write(batch_items.give_up, attempt)
