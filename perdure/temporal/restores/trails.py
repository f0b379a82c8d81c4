"""Finding a store's runs in Temporal, and reading from their histories how far each has come."""

import asyncio
import math
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from itertools import islice
from typing import Any, TypeVar

from temporalio.api.common.v1 import Payload
from temporalio.api.history.v1 import HistoryEvent
from temporalio.client import WorkflowExecution

from perdure.contracts.internal import CARRIED, TASK_TIMEOUTS, Dispatched
from perdure.contracts.public import REPLY_WORKFLOW
from perdure.core.safety.restores import Trail
from perdure.temporal.api import RPC_TIMEOUT, TemporalApi, batch_workflow_id
from perdure.temporal.encryption import is_of_retired_key
from perdure.temporal.histories import quoted

A = TypeVar("A")
T = TypeVar("T")
RUNNING = "ExecutionStatus = 'Running'"
ANY = "WorkflowId != ''"
_AT_ONCE = 8
_ENDS = ("completed", "failed", "timed_out", "canceled", "terminated", "continued_as_new")


async def each(work: Callable[[A], Awaitable[T | None]], subjects: Iterable[A]) -> list[T]:
    """The results that there are, of a few requests at a time."""
    results: list[T | None] = []
    rest = iter(subjects)
    while some := list(islice(rest, _AT_ONCE)):
        results += await asyncio.gather(*map(work, some))
    return [result for result in results if result is not None]


def as_time(seconds: float) -> str:
    """A moment as Temporal's queries spell it."""
    return quoted(datetime.fromtimestamp(seconds, UTC).isoformat())


async def listed(api: TemporalApi, queues: Iterable[str], where: str) -> list[WorkflowExecution]:
    """The replies on some task queues. Temporal's lists may lag by a moment."""

    async def on(queue: str) -> list[WorkflowExecution]:
        query = f"WorkflowType = '{REPLY_WORKFLOW}' AND TaskQueue = {quoted(queue)} AND {where}"
        return [run async for run in api.temporal.list_workflows(query, rpc_timeout=RPC_TIMEOUT)]

    with api.reaching():
        return [run for queue in queues for run in await api.send(partial(on, queue))]


async def read(
    api: TemporalApi, session: str, run_id: str | None, noticed_at: float
) -> Trail | None:
    """The trail of a run, by default the latest. None unless that is a reply of this store."""
    if run_id is None:
        if (run := await api.latest_run(session)) is None or not run.is_reply:
            return None
        run_id = run.id
    handle, events = api.temporal.get_workflow_handle(session, run_id=run_id), None
    with api.reaching(), api.unless_missing():
        events = (await api.call(handle.fetch_history)).events
    if not events:
        return None
    began = events[0].workflow_execution_started_event_attributes
    if is_of_retired_key(began.input.payloads, api.store.vault):
        return None  # it had closed by the time that this store let the key go
    given = await _decode(api, began.input.payloads)
    start = given if isinstance(given, dict) else {}
    carried = start.get(CARRIED) if began.continued_execution_run_id else None
    start = carried["opened"] if carried else start
    if start.get("store") not in (None, api.store.id):
        return None
    reply_id = start.get("reply_id")
    trail = Trail(
        session=session,
        run_id=run_id,
        first_run_id=began.first_execution_run_id,
        started_at=events[0].event_time.ToMilliseconds() / 1000,
        reply_id=reply_id if isinstance(reply_id, str) else began.first_execution_run_id,
        start=start,
        is_root=not (start.get("parent") or start.get("parent_call")),
        is_open=not any(
            events[-1].HasField(f"workflow_execution_{end}_event_attributes")  # type: ignore[arg-type]
            for end in _ENDS
        ),
    )
    trail.follow(carried)
    for event in events:
        if payloads := _result_in(event):
            trail.follow(await _decode(api, payloads))
    # Local activities reach a history only as their workflow task ends.
    is_local = began.workflow_task_timeout.ToTimedelta() == TASK_TIMEOUTS[True]
    trail.is_opaque = is_local and _has_unfinished_task(events, noticed_at)
    return trail


async def queued_items(api: TemporalApi, batch: str) -> float:
    """At most how many items a batch has yet to start, by the last round of its open run."""
    run = await api.latest_run(id := batch_workflow_id(batch, api.store.id))
    if not (run and run.is_open):
        return 0
    with api.reaching():
        history = await api.call(api.temporal.get_workflow_handle(id, run_id=run.id).fetch_history)
    for payloads in filter(None, map(_result_in, reversed(history.events))):
        if isinstance(result := await _decode(api, payloads), dict):
            return Dispatched.model_validate(result).progress.queued
    return math.inf


async def terminate(api: TemporalApi, session: str, run_id: str, reason: str) -> None:
    with api.reaching(), api.unless_missing():
        handle = api.temporal.get_workflow_handle(session, run_id=run_id)
        await api.call(handle.terminate, reason=reason)


def _result_in(event: HistoryEvent) -> Sequence[Payload]:
    marked = event.marker_recorded_event_attributes.details
    if "result" in marked:
        return marked["result"].payloads
    return event.activity_task_completed_event_attributes.result.payloads


def _has_unfinished_task(events: Sequence[HistoryEvent], begun_before: float) -> bool:
    for event in reversed(events):
        if event.HasField("workflow_task_completed_event_attributes"):
            break
        is_start = event.HasField("workflow_task_started_event_attributes")
        if is_start and event.event_time.ToMilliseconds() / 1000 < begun_before:
            return True
    return False


async def _decode(api: TemporalApi, payloads: Sequence[Payload]) -> Any:
    """A codec's failure is raised, since a history that cannot be read may hold a payment."""
    converter = api.temporal.data_converter
    if codec := converter.payload_codec:
        payloads = await codec.decode(payloads)
    with suppress(Exception):  # a bare client may have sent anything, which no worker could read
        return converter.payload_converter.from_payloads(payloads)[0]
    return None
