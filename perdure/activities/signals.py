"""Handing signals to the store, which judges them, and catching a workflow up with the store."""

import hashlib
import json
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from temporalio import activity

from perdure.activities.offloading import truncate
from perdure.activities.runtime import Runtime
from perdure.contracts import DeliverRequest, Letter, Message, News, RefreshRequest, Signal
from perdure.core.answers import Confirmation, ExternalResult, read, read_answers, read_messages
from perdure.core.calls import CallRecord
from perdure.core.errors import InputRefused
from perdure.core.messages import Output, ResultState, ToolResultBlock
from perdure.core.record import new_id
from perdure.core.text import clip
from perdure.core.turn import is_usable_id
from perdure.log import log
from perdure.store import answering, lifecycle, parcels
from perdure.store.answering import Verdict
from perdure.store.inbox import Contents, Submission
from perdure.store.transaction import Ledger


async def deliver(rt: Runtime, request: DeliverRequest) -> News:
    reply_id, letter, store = request.reply_id, request.letter, rt.hasty_store
    answer_id = _id_in(letter.payload, "answer_id")
    # The same for this signal when a workflow task runs again, or a reset applies it again.
    key = answer_id or f"{letter.number}-{_digest([reply_id, letter.payload])}"
    judge = _submit_message if letter.signal == Signal.MESSAGE else _answer
    try:
        if letter.problem:
            raise InputRefused(letter.problem)
        ledger, verdict = await store.read(answering.look_up, reply_id, key)
        verdict = verdict or await judge(rt, ledger, key, letter)
    except InputRefused as error:
        reason = clip(str(error), 500)
        log().info("input refused", reason=reason)
        verdict = await store.write(answering.refuse, reply_id, key, reason, answer_id)
    if parcel := _id_in(letter.payload, "parcel"):
        await store.write(parcels.discard, _session(), parcel)
    news = await store.read(answering.news_of, reply_id, verdict)
    if verdict.is_queued:
        await rt.dispatcher().wake_queue(_session())
    if verdict.call_ids:
        await _wake_successor(rt)
    return news


async def refresh(rt: Runtime, request: RefreshRequest) -> News:
    return await rt.hasty_store.write(answering.refresh, request)


async def _wake_successor(rt: Runtime) -> None:
    """Tell the run that a reset has put in this one's place, if there is one.

    That run may have caught up with the store just before this answer was stored. It would then
    stay parked on a call that no longer waits, so it is woken to catch up again.
    """
    dispatcher = rt.dispatcher()
    run = await dispatcher.describe(_session(), activity.info().workflow_run_id)
    if run and not run.is_open:
        await dispatcher.signal(_session(), Signal.WAKE, None)


async def _answer(rt: Runtime, ledger: Ledger, key: str, letter: Letter) -> Verdict:
    store, payload, sent_at = rt.hasty_store, letter.payload, await _sent_at(rt, letter)
    if parcel := _id_in(payload, "parcel"):
        payload = await _unpack(rt, parcel)
    if letter.signal == Signal.CONFIRM:
        confirmations = read_answers(Confirmation, payload, rt.limits)
        return await store.write(answering.confirm, ledger.id, key, confirmations, sent_at)
    results = read_answers(ExternalResult, payload, rt.limits)
    found = await store.read(answering.check, ledger.id, results, sent_at)
    truncated = {r.call_id: await _truncate(rt, *found[r.call_id], r) for r in results}
    return await store.write(answering.give_results, ledger.id, key, results, sent_at, truncated)


async def _truncate(rt: Runtime, ledger: Ledger, call: CallRecord, sent: ExternalResult) -> Output:
    agent, state = rt.agent_for(ledger), ResultState(sent.state)
    metadata = await rt.hasty_store.read(lifecycle.metadata_of, ledger.id)
    ctx = rt.context(ledger, metadata, emit=lambda events: None)
    result = ToolResultBlock(id=call.id, name=call.name, output=sent.output, state=state)
    return await truncate(agent, rt.offloader(agent), ctx, result)


async def _submit_message(rt: Runtime, ledger: Ledger, key: str, letter: Letter) -> Verdict:
    message = read(Message, letter.payload, "message")
    if message.reply_id not in (None, ledger.id):
        raise InputRefused(f"The message is not for reply {ledger.id!r}. Leave its reply_id out.")
    rt.limits.check_id(id := message.id or key, "message id")
    if message.agent is not None:
        rt.limits.check_id(message.agent, "agent name")
    rt.limits.check_json(message.metadata, "the metadata")
    if message.parcel:  # from a client of release 0001
        contents = Contents.model_validate(await _unpack(rt, message.parcel))
    else:
        messages = read_messages(message.input, rt.limits)
        contents = Contents(messages=messages, metadata=message.metadata or {})
    if not contents.messages:
        raise InputRefused("The message is empty. Give it an input.")
    submission = Submission(
        session=ledger.session,
        id=id,
        contents=contents,
        on_busy=message.on_busy,
        reply_id=new_id(),
        agent=message.agent or ledger.agent,
        task_queue=activity.info().task_queue,
    )
    return await rt.hasty_store.write(answering.submit_message, ledger.id, key, submission)


async def _sent_at(rt: Runtime, letter: Letter) -> datetime:
    """When the workflow saw a signal; or, where a deadline makes it matter, when Temporal did."""
    if letter.maybe_late:  # it may have come in time, and waited for a worker
        client, info = activity.client(), activity.info()
        run = client.get_workflow_handle(_session(), run_id=info.workflow_run_id)
        with rt.dispatcher().reaching():
            history = await run.fetch_history()
        for event in history.events:
            signal = event.workflow_execution_signaled_event_attributes
            with suppress(Exception):  # a signal that cannot be decoded is not this one
                if signal.signal_name == letter.signal and [letter.payload] == (
                    await client.data_converter.decode(signal.input.payloads)
                ):
                    return event.event_time.ToDatetime(UTC)
    return datetime.fromtimestamp(letter.received_at, UTC)


async def _unpack(rt: Runtime, parcel: str) -> Any:
    if (value := await rt.hasty_store.read(parcels.find, _session(), parcel)) is None:
        raise InputRefused("The signal's content is not in the worker's store. Send it again.")
    return value


def _id_in(payload: Any, field: str) -> str | None:
    first = payload[0] if isinstance(payload, list) and payload else payload
    value = first.get(field) if isinstance(first, dict) else None
    return value if isinstance(value, str) and is_usable_id(value) else None


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:24]


def _session() -> str:
    return str(activity.info().workflow_id)
