"""The workflow that stops the sub-agents of a parent that has closed without doing so."""

import asyncio
from contextlib import suppress
from itertools import islice
from typing import Any

from temporalio import workflow
from temporalio.exceptions import WorkflowAlreadyStartedError

from perdure.contracts.internal import (
    TASK_TIMEOUTS,
    WATCH_WORKFLOW,
    Activity,
    Carried,
    WatchRequest,
)
from perdure.contracts.public import Signal
from perdure.workflows import activity_calls
from perdure.workflows.signals import send_signal

_LOOKS_PER_RUN = 100


@workflow.defn(name=WATCH_WORKFLOW)
class WatchWorkflow:
    """A child of the parent's run, which Temporal therefore cancels however that run closes.

    If the parent has only continued as new, the next run starts a watch of its own and releases
    this one. The parent may be terminated before it gets to that, so this one looks until then.
    """

    def __init__(self) -> None:
        self._is_released = False

    @workflow.run
    async def run(self, payload: Any) -> None:
        if not workflow.info().continued_run_id:
            with suppress(asyncio.CancelledError):
                await workflow.wait_condition(lambda: self._is_released)
        request = WatchRequest.model_validate(payload)
        for pause in islice(activity_calls.LOOKS, _LOOKS_PER_RUN):
            if self._is_released or not await activity_calls.bookkeeping(
                Activity.CHECK_PARENT, request, "look for the parent"
            ):
                return
            await activity_calls.wait_at_most(pause, lambda: self._is_released)
        if not self._is_released:
            workflow.continue_as_new(payload)

    @workflow.signal(name=Signal.WAKE.value)
    def release(self, *_: Any) -> None:
        self._is_released = True


class Watches:
    """The parent's side: one watch, for as long as any of its sub-agents runs."""

    def __init__(self, reply_id: str, carried: Carried) -> None:
        self.count = carried.watches
        self._reply_id = reply_id
        self._inherited = self._id() if carried.sub_agents else None
        self._holders = 0
        self._is_up = False
        self._tasks: list[asyncio.Task[None]] = []

    async def acquire(self) -> None:
        """Return once a watch has started. Cancelling this does not cancel the watch."""
        self._holders += 1
        if self._holders == 1:
            self.count, self._is_up = self.count + 1, False
            self._tasks.append(asyncio.create_task(self._start()))
        await workflow.wait_condition(lambda: self._is_up)

    def release(self) -> None:
        self._holders -= 1
        if not self._holders:
            # Nothing waits for this, since a watch that misses it ends after the parent.
            self._tasks.append(asyncio.create_task(send_signal(self._id(), Signal.WAKE)))

    async def _start(self) -> None:
        info = workflow.info()
        request = WatchRequest(
            reply_id=self._reply_id, session=info.workflow_id, run_id=info.first_execution_run_id
        )
        with suppress(WorkflowAlreadyStartedError):  # before a reset
            await workflow.start_child_workflow(
                WATCH_WORKFLOW,
                request.compact(),
                id=self._id(),
                task_timeout=TASK_TIMEOUTS[False],
                parent_close_policy=workflow.ParentClosePolicy.REQUEST_CANCEL,
                static_summary="stop the sub-agents if their parent is terminated",
            )
        self._is_up = True
        inherited, self._inherited = self._inherited, None
        if inherited:
            await send_signal(inherited, Signal.WAKE)

    def _id(self) -> str:
        return f"perdure-watch-{workflow.info().first_execution_run_id}-{self.count}"
