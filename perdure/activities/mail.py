"""Delivering signals to the store, which judges them, and starting queued messages."""

import hashlib
import json
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from temporalio import activity

from perdure.activities.lifecycle import check_store
from perdure.activities.offloading import truncate
from perdure.activities.runtime import Runtime
from perdure.contracts import (
    DeliverRequest,
    Letter,
    Message,
    News,
    QueueRequest,
    RefreshRequest,
    Signal,
    Start,
)
from perdure.core.answers import Confirmation, ExternalResult, read, read_answers, read_messages
from perdure.core.calls import CallRecord
from perdure.core.errors import InputRefused
from perdure.core.messages import Output, ResultState, ToolResultBlock
from perdure.core.record import new_id
from perdure.core.text import clip
from perdure.core.turn import is_usable_id
from perdure.dispatch import preview
from perdure.log import log
from perdure.store import answering, inbox, lifecycle, parcels, registry
from perdure.store.answering import Verdict
from perdure.store.inbox import Contents
from perdure.store.transaction import Ledger, Transaction


async def deliver(rt: Runtime, request: DeliverRequest) -> News:
    reply_id, letter, store = request.reply_id, request.letter, rt.hasty_store
    answer_id = _id_in(letter.payload, "answer_id")
    # The same for this signal when a workflow task runs again, or a reset applies it again.
    key = answer_id or f"{letter.number}-{_digest([reply_id, letter.payload])}"
    judge = _post if letter.signal == Signal.MESSAGE else _answer
    try:
        if letter.problem:
            raise InputRefused(letter.problem)
        verdict = await store.read(answering.find_verdict, reply_id, key)
        verdict = verdict or await judge(rt, reply_id, key, letter)
    except InputRefused as error:
        reason = clip(str(error), 500)
        log().info("input refused", reason=reason)
        verdict = await store.write(answering.refuse, reply_id, key, reason, answer_id)
    if parcel := _id_in(letter.payload, "parcel"):
        await store.write(parcels.discard, _session(), parcel)
    news, has_ended = await store.read(_news, reply_id, verdict)
    if has_ended and letter.signal == Signal.MESSAGE:  # otherwise closing the reply does this
        await rt.dispatcher().wake_queue(_session())
    if verdict.call_ids:
        await _wake_successor(rt)
    return news


async def refresh(rt: Runtime, request: RefreshRequest) -> News:
    ids = (request.reply_id, request.versions, request.overdue)
    moved = await rt.hasty_store.write(answering.refresh, *ids)
    # A reset may have come between storing an answer and waking the sub-agent that it is for.
    wake = await rt.hasty_store.read(answering.answered_sub_agents, _session())
    return News(calls=tuple(moved), wake=tuple(wake))


async def start_queued(rt: Runtime, request: QueueRequest) -> bool:
    """Start the oldest queued message if the session is free. Returns whether any was queued."""
    check_store(rt, request.store)
    dispatcher = rt.dispatcher()
    if (start := await rt.store.read(inbox.next_queued, request.session)) is None:
        return False
    local = await rt.store.read(registry.is_local, dispatcher.task_queue, start["agent"])
    await dispatcher.start(request.session, start, local=local)
    return True


async def _wake_successor(rt: Runtime) -> None:
    """If this run was reset meanwhile, the new one may have caught up before this answer came."""
    dispatcher = rt.dispatcher()
    run = await dispatcher.describe(_session(), activity.info().workflow_run_id)
    if run and not run.is_open:
        await dispatcher.signal(_session(), Signal.WAKE, None)


async def _answer(rt: Runtime, reply_id: str, key: str, letter: Letter) -> Verdict:
    store, payload, sent_at = rt.hasty_store, letter.payload, await _sent_at(rt, letter)
    if parcel := _id_in(payload, "parcel"):
        payload = await _unpack(rt, parcel)
    if letter.signal == Signal.CONFIRM:
        confirmations = read_answers(Confirmation, payload, rt.limits)
        return await store.write(answering.confirm, reply_id, key, confirmations, sent_at)
    results = read_answers(ExternalResult, payload, rt.limits)
    found = await store.read(answering.check, reply_id, results, sent_at)
    truncated = {r.call_id: await _truncate(rt, *found[r.call_id], r) for r in results}
    return await store.write(answering.submit, reply_id, key, results, sent_at, truncated)


async def _truncate(rt: Runtime, ledger: Ledger, call: CallRecord, sent: ExternalResult) -> Output:
    agent, state = rt.agent(ledger.agent), ResultState(sent.state)
    metadata = await rt.hasty_store.read(lifecycle.metadata_of, ledger.id)
    ctx = rt.context(ledger, metadata, emit=lambda events: None)
    result = ToolResultBlock(id=call.id, name=call.name, output=sent.output, state=state)
    return await truncate(agent, rt.offloader(agent), ctx, result)


async def _post(rt: Runtime, reply_id: str, key: str, letter: Letter) -> Verdict:
    message = read(Message, letter.payload, "message")
    if message.reply_id not in (None, reply_id):
        raise InputRefused(f"The message is not for reply {reply_id!r}. Leave its reply_id out.")
    rt.limits.check_id(id := message.id or key, "message id")
    if message.agent is not None:
        rt.limits.check_id(message.agent, "agent name")
    rt.limits.check_json(message.metadata, "the metadata")
    if message.parcel:
        contents = Contents.model_validate(await _unpack(rt, message.parcel))
    else:
        messages = read_messages(message.input, rt.limits)
        contents = Contents(messages=messages, metadata=message.metadata or {})
    if not contents.messages:
        raise InputRefused("The message is empty. Give it an input.")

    def post(tx: Transaction) -> Verdict:
        ledger = tx.ledger(reply_id)
        if verdict := answering.find_verdict(tx, reply_id, key):
            return verdict
        if ledger.books.ancestors:
            raise InputRefused(f"This is a sub-agent. Send to session {ledger.root_session!r}.")
        start = Start(agent=message.agent or ledger.agent, input=preview(contents.messages))
        interrupt = False
        if message.on_busy == "steer":
            inbox.steer(tx, ledger, id, start.compact(), contents)
        elif inbox.post(tx, ledger.session, id, "queued", new_id(), start.compact(), contents):
            interrupt = message.on_busy == "interrupt"
        return answering.record(tx, reply_id, key, Verdict(interrupt=interrupt))

    return await rt.hasty_store.write(post)


def _news(tx: Transaction, reply_id: str, verdict: Verdict) -> tuple[News, bool]:
    root = tx.ledger(reply_id)
    found = answering.find_calls(tx, root, verdict.call_ids).values()
    news = News(
        refusal=verdict.refusal,
        calls=tuple(call.outline() for _, call in found),
        received=root.books.received,
        interrupt=verdict.interrupt,
        wake=tuple(sorted({ledger.session for ledger, _ in found if ledger is not root})),
    )
    return news, root.ended_at is not None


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
