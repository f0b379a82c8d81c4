"""One firing of a schedule."""

import hashlib
import json

from perdure.activities.open_and_close import check_store
from perdure.activities.runtime import Runtime
from perdure.contracts.internal import FiringRequest
from perdure.core.base_record import Json
from perdure.core.errors import InputRefused
from perdure.core.messages import Msg, as_plain_text
from perdure.core.schedules import Timing
from perdure.store import schedules
from perdure.store.message_queue import ReplyInput, Submission
from perdure.submit import submit
from perdure.temporal_api import TemporalApi
from perdure.timing import first_of_its_name


async def fire(rt: Runtime, request: FiringRequest) -> Json:
    """The reply's id comes from the time that was due, so this may be repeated at will."""
    check_store(rt, request.store)
    api, id, due_at = rt.api(), request.schedule, int(request.due_at or 0)
    info = await api.store.read(schedules.find, id)
    at = first_of_its_name(info or Timing(), due_at)
    key = json.dumps([request.store, id, at.isoformat()])
    reply_id = hashlib.sha256(key.encode()).hexdigest()[:32]
    try:
        session = await _send(api, id, reply_id)
    except InputRefused as error:
        await api.store.write(schedules.note_firing, id, at, None, str(error))
        raise
    if session is None:
        return {"skipped": "The schedule has been removed."}
    await api.store.write(schedules.note_firing, id, at, session, None)
    return {"session": session, "reply_id": reply_id}


async def _send(api: TemporalApi, schedule: str, reply_id: str) -> str | None:
    if (prepared := await api.store.write(schedules.prepare_firing, schedule, reply_id)) is None:
        return None
    info, messages = prepared[0], [Msg.model_validate(message) for message in prepared[1]]
    submission = Submission(
        session=info.session or reply_id,
        id=reply_id,
        reply_input=ReplyInput(messages=messages, metadata={}),
        on_busy="queue",
        text=as_plain_text(messages),
        reply_id=reply_id,
        agent=info.agent,
        task_queue=api.task_queue,
    )
    await submit(api, submission)
    return submission.session
