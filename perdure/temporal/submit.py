"""Getting an input to a session: as the start of a run if it is free, or else through the store."""

from contextlib import suppress
from dataclasses import dataclass

from perdure.contracts.public import Start
from perdure.core.base_record import new_id
from perdure.core.errors import InputRefused, ServerUnavailable
from perdure.core.messages import preview
from perdure.core.records.limits import fits_history
from perdure.store.replies import message_queue
from perdure.store.replies.message_queue import Submission, Survey
from perdure.store.sessions import blobs
from perdure.temporal.api import OpenRun, TemporalApi
from perdure.temporal.errors import id_taken


@dataclass(frozen=True)
class Recipient:
    """The reply that reads an input, and its run if that has just been started."""

    reply_id: str
    run_id: str | None = None


async def submit(api: TemporalApi, submission: Submission) -> Recipient:
    """Start a reply, or do what `on_busy` says.

    A reply that ends may leave steering messages that start the next one. An input that started a
    run on the strength of an earlier look at the store would overtake those. So when Temporal shows
    the session to be free after all, the store is surveyed again first.
    """
    store, session, is_free = api.store, submission.session, False
    while True:
        survey = await store.read(message_queue.survey, submission)
        if survey.destination:
            return Recipient(survey.destination)
        may_start = not survey.has_queue and (is_free or not survey.looks_busy)
        if may_start and (run_id := await _start(api, submission, survey)):
            return Recipient(submission.reply_id, run_id)
        run = await _open_run(api, session, survey)
        if run and run.reply_id == submission.reply_id:
            return Recipient(run.reply_id, run.first_run_id)
        if run or survey.has_queue:
            running = run.reply_id if run else None
            # A batch tries again by itself, and could not cancel an item that was queued.
            is_closing = bool(run and run.has_ended and not submission.is_background)
            filed = store.write_durably(message_queue.submit, submission, running, is_closing)
            return Recipient(await filed)
        if may_start and await api.is_held_by_another(session):
            raise id_taken(session)
        is_free = True


async def _start(api: TemporalApi, submission: Submission, survey: Survey) -> str | None:
    """The id of the new run, or None if the session has one already."""
    store, session, reply_input = api.store, submission.session, submission.reply_input
    start = Start(
        agent=submission.agent,
        reply_id=submission.reply_id,
        store=store.id,
        input=submission.text or [message.dump() for message in reply_input.messages],
        metadata=reply_input.metadata or None,
    )
    if not fits_history([start.input, reply_input.metadata]):
        blob_id = new_id()
        start = start.but(input=preview(reply_input.messages), metadata=None, parcel=blob_id)
        await store.bulk.write(blobs.put, session, blob_id, reply_input.dump())

    async def discard_input() -> None:
        if start.parcel:
            await store.write(blobs.discard, session, start.parcel)

    # After any other error the run may have started, and would need its input.
    try:
        run_id = await api.start(
            session,
            start,
            submission.task_queue,
            local=survey.is_local,
            owner=survey.owner,
            is_background=submission.is_background,
        )
    except InputRefused:
        await discard_input()
        raise
    if run_id is None:
        await discard_input()
    return run_id


async def _open_run(api: TemporalApi, session: str, survey: Survey) -> OpenRun | None:
    if not survey.has_queue:
        return await api.open_run_once_settled(session)
    with suppress(ServerUnavailable):  # the store alone knows where the message goes
        return await api.open_run(session)
    return None
