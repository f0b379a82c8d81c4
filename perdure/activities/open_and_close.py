"""Opening and closing a reply."""

import asyncio
import json
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

from temporalio import activity

from perdure import metrics
from perdure.activities.tool.handoff_calls import started_middleware
from perdure.agent import Agent
from perdure.contracts.internal import CloseRequest, Opened, OpenRequest, Steered
from perdure.contracts.public import Start, bounded
from perdure.core.base_record import Json
from perdure.core.errors import (
    ConfigurationError,
    InputRefused,
    StoreError,
    StoreUnavailable,
    UnknownAgent,
)
from perdure.core.events import Event
from perdure.core.inputs import read, read_messages
from perdure.core.messages import preview
from perdure.core.records.reply_context import ReplyContext
from perdure.core.records.results import INTERRUPTION_MESSAGE, Ending, FinishedReason
from perdure.core.records.session_details import read_details
from perdure.core.state import LoopSettings
from perdure.core.text import clip, visible
from perdure.observability import tracing
from perdure.observability.log import log, loggable
from perdure.observability.redaction import describe, traceback_of
from perdure.runtime.cancellation_guards import as_ordinary_failures
from perdure.runtime.runtime import Runtime
from perdure.runtime.step import Step, StepKillsWorkers
from perdure.store.documents import Interrupted, ReplyDetails, ReplyEnded, Superseded
from perdure.store.feeds.event_writer import write_events
from perdure.store.reads import queries
from perdure.store.replies import interrupts, lifecycle, message_queue
from perdure.store.replies.interrupts import StopCause
from perdure.store.replies.lifecycle import Opening
from perdure.store.replies.message_queue import ReplyInput
from perdure.store.sessions import forks
from perdure.store.transaction import StoredReply, Transaction
from perdure.store.workers import attempts, hosts
from perdure.store.workers.attempts import StepId
from perdure.temporal.api import fairness_key

# A sync tool is given a second to stop, once its worker has heard of the interrupt.
_STOP_SECONDS, _LOOK_SECONDS = 2.0, 0.02


async def open_reply(rt: Runtime, request: OpenRequest) -> Opened:
    """Raises only if there can be no reply. Otherwise even a refusal ends with `REPLY_END`."""
    start = read(Start, request.start, "workflow input")
    check_store(rt, start.store)
    await rt.hand_back_if_lacking([start.agent])
    opening, asked = _opening(rt, start, request.run_id)
    try:
        reply, details = await rt.fail_fast_store.write(_open, opening)
    except (InputRefused, StoreError) as error:
        if not isinstance(error, StoreUnavailable):  # it never will open, so let the queue move on
            await rt.fail_fast_store.write(message_queue.give_up, opening.session, opening.reply_id)
        raise
    opened = Opened(
        reply_id=reply.id,
        agent=reply.agent,
        asked=asked,
        searchable=rt.searchable,
        parent_call=start.parent and start.parent.call_id,
    )
    if reply.ended_at is not None:
        return opened.but(error="The reply has already ended.")
    log().info("reply started", reply_id=reply.id, agent=reply.agent)
    await _start_trace(rt, reply, opening.parent)
    try:
        prepared = await _prepare(rt, reply, details, is_interrupted=request.interrupted)
    except (Interrupted, ReplyEnded):
        agent = rt.agents.served.get(reply.agent)
        return opened.but(
            interrupted=True, settings=rt.settings_of(agent) if agent else LoopSettings()
        )
    if isinstance(prepared, Ending):
        return opened.but(error=prepared.error, error_type=prepared.error_type)
    settings = rt.settings_of(prepared).but(fairness_key=fairness_key(details.owner))
    if undoings := reply.progress.undoings:  # each takes a turn, and so does their end
        settings = settings.but(max_iters=settings.max_iters + len(undoings) + 1)
    return opened.but(settings=settings)


def _open(tx: Transaction, opening: Opening) -> tuple[StoredReply, ReplyDetails]:
    forks.set_apart(tx, opening.session)
    reply = lifecycle.open_reply(tx, opening)
    return reply, reply.details()


async def _prepare(
    rt: Runtime, reply: StoredReply, details: ReplyDetails, *, is_interrupted: bool
) -> Agent | Ending:
    """Find a reply's agent and run its start hooks, or say how the reply must end."""
    store, progress = rt.fail_fast_store, reply.progress
    if is_interrupted:  # quick code of the user's still finishes, and slow code is stopped
        await store.write(interrupts.request, reply.id)
    step = Step(id=StepId(reply.id, "configure"), what="configure", is_hook=True)
    find = partial(rt.agents_for, reply, details)
    try:
        agents = await (rt.steps.run(step, find) if rt.agents.may_be_configured(reply) else find())
    except (ConfigurationError, UnknownAgent, StepKillsWorkers) as error:
        log().error(loggable(str(error)))
        return _failure(str(error), error)
    agent = agents[-1]
    settled = {"token_budget": agent.token_budget, "notifies": rt.notifying_queue(agents)}
    if progress.awaits_configure or settled != progress.model_dump(include=set(settled)):
        await store.write(lifecycle.note, reply.id, awaits_configure=False, **settled)
    if rt.worker.host and any(one.affinity for one in agents):
        await store.write(hosts.bind, reply.root_session, rt.worker.host)

    async def run_start_hooks(ctx: ReplyContext) -> None:
        for layer in agent.middleware:
            await layer.on_reply_start(ctx)

    if not agent.middleware or reply.last_offset > 1:  # it has begun, before a reset
        return agent
    step = Step(id=StepId(reply.id, "start"), what="on_reply_start", is_hook=True)
    return await _run_hooks(rt, reply, details, step, run_start_hooks) or agent


async def stop_reply(rt: Runtime, request: CloseRequest) -> None:
    await rt.fail_fast_store.write(lifecycle.stop, request.reply_id, request.ending)
    await rt.steps.stop_as_told([request.reply_id])


async def _stop_steps_ahead(rt: Runtime, request: CloseRequest) -> None:
    """The workflow has waited only for its activities. A step that ran ahead has output too."""
    await stop_reply(rt, request)
    with suppress(TimeoutError):
        async with asyncio.timeout(_STOP_SECONDS):
            while await rt.fail_fast_store.read(attempts.running, [request.reply_id]):
                await asyncio.sleep(_LOOK_SECONDS)


async def close_reply(rt: Runtime, request: CloseRequest) -> Json | Steered:
    if was_interrupted := request.ending.reason == FinishedReason.INTERRUPTED:
        await _stop_steps_ahead(rt, request)
    reply, details = await rt.fail_fast_store.read(queries.reply_and_details, request.reply_id)
    await rt.hand_back_if_lacking(reply.agents)
    agents = await _agents_at_the_end(rt, reply, details)
    message = agents[-1].interruption_message if agents else INTERRUPTION_MESSAGE
    await rt.start_notifying(reply, agents[-1:])
    if layers := agents and (await started_middleware(rt, reply, details, agents[-1]))[::-1]:
        if steered := lifecycle.unread_steering(reply, request):
            return steered

        async def run_end_hooks(ctx: ReplyContext) -> None:
            for layer in layers:
                await layer.on_reply_end(ctx, lifecycle.result_for(reply, request.ending, message))

        # The interrupt that has ended a reply must not also stop the hooks that are told of it.
        stops_for = [] if was_interrupted else [StopCause.INTERRUPTED]
        step = Step(
            id=StepId(reply.id, "end"), what="on_reply_end", is_hook=True, stops_for=stops_for
        )
        failure = None
        with suppress(Interrupted):
            if not reply.ended_at:
                failure = await _run_hooks(rt, reply, details, step, run_end_hooks)
        # The hooks have been told of the end, so a message that came meanwhile is for the next.
        request = request.but(ending=failure or request.ending, unless_steered=False)

    closed = await rt.fail_fast_store.write(lifecycle.close, request, message)
    if isinstance(closed, Steered):
        return closed
    log().info("reply ended", finished_reason=str(closed.finished_reason))
    metrics.reply_ended(reply.agent if agents else "unknown", closed.finished_reason)
    return bounded(closed, json.dumps(closed.output))


async def _agents_at_the_end(rt: Runtime, reply: StoredReply, details: ReplyDetails) -> list[Agent]:
    """A reply must end even if a deploy has removed its agent, or its `configure` now fails."""
    find = partial(rt.agents.as_far_as_known, reply, details)
    step = Step(id=StepId(reply.id, "configure"), what="configure", is_hook=True, stops_for=())
    try:
        return await (rt.steps.run(step, find) if rt.agents.may_be_configured(reply) else find())
    except (ConfigurationError, UnknownAgent, StepKillsWorkers):
        return [rt.agents.served[reply.agent]] if reply.agent in rt.agents.served else []


def check_store(rt: Runtime, senders: str | None) -> None:
    if senders not in (None, rt.store.id):
        raise StoreError(
            f"The client and the worker use different stores: the worker's is {rt.store.name}. "
            "Give both the same PERDURE_STORE, or run both with the same PERDURE_HOME."
        )


def _opening(rt: Runtime, start: Start, run_id: str) -> tuple[Opening, str]:
    """What to open, and a preview of what was asked."""
    reply_id = run_id if start.reply_id is None else start.reply_id
    session = str(activity.info().workflow_id)
    rt.limits.check_id(reply_id, "reply_id")
    rt.limits.check_id(session, "session id")
    opening = Opening(
        reply_id=reply_id,
        session=session,
        agent=visible(clip(start.agent, 80)),
        run_id=run_id,
        reply_input=start.parcel or ReplyInput(messages=[], metadata={}),
        configurable=rt.agents.configurable,
        details=read_details(rt.limits, start.owner, start.labels, start.title),
        parent=start.parent.reply_id if start.parent else None,
    )
    try:
        if not start.parent or start.agent in rt.agents.served:  # or else `configure` has made it
            agent = rt.agents.named(start.agent)
            notifies = rt.notifying_queue([agent])
            opening = replace(
                opening, token_budget=agent.token_budget, notifies=notifies, version=agent.version
            )
        messages = read_messages(start.input, rt.limits)
        rt.limits.check_json(start.metadata, "the metadata")
    except InputRefused as error:
        log().warning(str(error), reply_id=reply_id)
        return replace(opening, refusal=_failure(str(error), error)), ""
    reply_input = start.parcel or ReplyInput(messages=messages, metadata=start.metadata or {})
    return replace(opening, reply_input=reply_input), preview(messages)


async def _start_trace(rt: Runtime, reply: StoredReply, parent_id: str | None) -> None:
    if reply.progress.trace or not tracing.is_on():
        return
    parent = await rt.fail_fast_store.read(queries.find_reply, parent_id) if parent_id else None
    trace = tracing.start_trace(
        reply.agent, reply.session, reply.id, parent.progress.trace if parent else None
    )
    await rt.fail_fast_store.write(lifecycle.note, reply.id, trace=trace)


async def _run_hooks(
    rt: Runtime,
    reply: StoredReply,
    details: ReplyDetails,
    step: Step,
    hooks: Callable[[ReplyContext], Awaitable[None]],
) -> Ending | None:
    """Run middleware, and say how the reply must end if it raised."""
    events: list[Event] = []

    async def run() -> Ending | None:
        try:
            with as_ordinary_failures():
                await hooks(rt.steps.storing_once(rt.context(reply, details, events.extend)))
        except Superseded:  # the hooks are another worker's now, and have not failed
            raise
        except Exception as error:
            log().error("middleware raised", error=describe(error), traceback=traceback_of(error))
            return _failure(describe(error), error)
        return None

    try:
        failure = await rt.steps.run(step, run)
    except StepKillsWorkers as error:
        log().error(str(error))
        failure = _failure(str(error), error)
    if events:
        await rt.fail_fast_store.write(write_events, reply.id, events)
    return failure


def _failure(message: str, error: Exception) -> Ending:
    return Ending(
        reason=FinishedReason.ERROR, error=clip(message, 1000), error_type=type(error).__name__
    )
