"""Getting an input to a session: as the start of a run if it is free, or else through its inbox."""

from contextlib import suppress
from dataclasses import dataclass

from perdure.contracts import Signal, Start
from perdure.core.errors import ServerUnavailable, SessionBusy
from perdure.core.limits import fits_history
from perdure.core.messages import preview
from perdure.core.record import new_id
from perdure.dispatch import Dispatcher, OpenRun
from perdure.store import inbox, parcels
from perdure.store.inbox import Submission, Survey


@dataclass(frozen=True)
class Destination:
    """The reply that reads an input, and its run if that has just been started."""

    reply_id: str
    run_id: str | None = None


async def submit(dispatcher: Dispatcher, submission: Submission) -> Destination:
    """Start a reply, or do what `on_busy` says.

    A reply that ends may leave steering messages that start the next one. An input that started a
    run on the strength of an earlier look at the store would overtake those. So when Temporal shows
    the session to be free after all, the store is surveyed again first.
    """
    store, session, is_free = dispatcher.store, submission.session, False
    while True:
        survey = await store.read(inbox.survey, submission)
        if survey.destination:
            return Destination(survey.destination)
        may_start = not survey.has_queue and (is_free or not survey.looks_busy)
        if may_start and (run_id := await _start(dispatcher, submission, survey)):
            return Destination(submission.reply_id, run_id)
        run = await _open_run(dispatcher, session, survey)
        if run and run.reply_id == submission.reply_id:
            return Destination(run.reply_id, run.first_run_id)
        if run or survey.has_queue:
            return await _file(dispatcher, submission, survey, run.reply_id if run else None)
        is_free = True


async def _start(dispatcher: Dispatcher, submission: Submission, survey: Survey) -> str | None:
    """The id of the new run, or None if the session has one already."""
    store, session, contents = dispatcher.store, submission.session, submission.contents
    start = Start(
        agent=submission.agent,
        reply_id=submission.reply_id,
        store=store.id,
        input=submission.text or [message.dump() for message in contents.messages],
        metadata=contents.metadata or None,
    )
    if not fits_history([start.input, contents.metadata]):
        parcel = new_id()
        start = start.but(input=preview(contents.messages), metadata=None, parcel=parcel)
        await store.bulk.write(parcels.put, session, parcel, contents.dump())
    run_id = await dispatcher.start(session, start, submission.task_queue, local=survey.is_local)
    if run_id is None and start.parcel:
        await store.write(parcels.discard, session, start.parcel)
    return run_id


async def _open_run(dispatcher: Dispatcher, session: str, survey: Survey) -> OpenRun | None:
    if not survey.has_queue:
        return await dispatcher.open_run_once_settled(session)
    with suppress(ServerUnavailable):  # the store alone knows where the message goes
        return await dispatcher.open_run(session)
    return None


async def _file(
    dispatcher: Dispatcher, submission: Submission, survey: Survey, running: str | None
) -> Destination:
    session = submission.session
    try:
        placement = await dispatcher.store.write_durably(inbox.submit, submission, running)
    except SessionBusy:
        if survey.has_queue:  # in case whoever queued them died before saying so
            await dispatcher.wake_queue(session)
        raise
    if placement.interrupts:
        await dispatcher.signal(session, Signal.INTERRUPT, {"reply_id": placement.interrupts})
    if placement.is_queued:
        # It is queued, so do not invite a retry. A reply's end or a reader also wakes the queue.
        with suppress(ServerUnavailable):
            await dispatcher.wake_queue(session)
    return Destination(placement.reply_id)
