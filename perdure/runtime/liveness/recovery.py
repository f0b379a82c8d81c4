"""Having Temporal retry at once what lost workers were given, and not when it times out."""

import asyncio
import time
from collections import deque
from collections.abc import Container
from datetime import timedelta

from temporalio.api.enums.v1 import PendingActivityState
from temporalio.api.workflowservice.v1 import ResetStickyTaskQueueRequest
from temporalio.client import Client
from temporalio.common import MetricMeter
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory
from temporalio.service import RPCError, RPCStatusCode

from perdure import metrics
from perdure.core.errors import StoreError
from perdure.observability.log import log
from perdure.runtime.liveness.failure_detector import Suspicion
from perdure.runtime.liveness.workflow_tasks import WorkflowTasks
from perdure.store import Store
from perdure.store.changes import ChangeSignal
from perdure.store.workers import attempts, workers

_SWEEP_INTERVAL = 1.0
_AT_ONCE = 8
_RPC_TIMEOUT = timedelta(seconds=2)


class Recovery:
    """Asks Temporal what a lost worker holds, rather than keep a record of its task tokens.

    A worker can die between being given a task and recording it. A frozen one is even given new
    tasks, through the polls that it left open. Neither would be in any record.
    """

    def __init__(self, temporal: Client, store: Store, task_queue: str, meter: MetricMeter) -> None:
        self._temporal, self._store, self._task_queue = temporal, store, task_queue
        self._meter = meter
        self._workflow_tasks = WorkflowTasks(temporal, _RPC_TIMEOUT)
        self._has_news = ChangeSignal()
        self._sweep_until = 0.0
        self._unswept: deque[str] = deque()

    def on_lost(self, lost: Suspicion) -> None:
        why = "its process has ended" if lost.is_dead else "its lease has run out"
        log().warning("worker lost", worker=lost.peer.identity, why=why)
        metrics.worker_lost(self._meter)
        seconds = 2 * _SWEEP_INTERVAL if lost.is_dead else workers.POLL_SECONDS
        self._sweep_until = max(self._sweep_until, time.monotonic() + seconds)
        self._has_news.set()

    async def sweep_for_ever(self) -> None:
        self._has_news.set()  # whoever found the last loss may have died before it had swept
        while True:
            is_due = self._unswept or time.monotonic() < self._sweep_until
            is_thorough = await self._has_news.wait_at_most(_SWEEP_INTERVAL if is_due else None)
            try:
                await self._sweep(is_thorough)
            except StoreError:
                await asyncio.sleep(_SWEEP_INTERVAL)
                self._has_news.set()

    async def _sweep(self, is_thorough: bool) -> None:
        """If Temporal is down or throttled, the next sweep goes on where this one stops."""
        identities = await self._store.read(workers.lost_identities, self._task_queue)
        if not identities:
            self._unswept.clear()
        elif is_thorough or not self._unswept:
            sessions = await self._store.bulk.read(attempts.sessions_at_risk, is_thorough)
            self._unswept = deque(sessions)

        async def retry_some() -> None:
            while self._unswept:
                try:
                    await self._retry(session := self._unswept.popleft(), identities)
                except RPCError:
                    self._unswept.append(session)
                    return

        await asyncio.gather(*(retry_some() for _ in range(_AT_ONCE)))

    async def _retry(self, session: str, lost: Container[str]) -> None:
        temporal = self._temporal
        try:
            run = await temporal.get_workflow_handle(session).describe(rpc_timeout=_RPC_TIMEOUT)
            held = [
                activity.activity_id
                for activity in run.raw_description.pending_activities
                if activity.state != PendingActivityState.PENDING_ACTIVITY_STATE_SCHEDULED
                and activity.last_worker_identity in lost
            ]
            if held:
                # Most likely the run is cached where its activities ran, and its next task would
                # wait there first.
                execution = run.raw_description.workflow_execution_info.execution
                await temporal.workflow_service.reset_sticky_task_queue(
                    ResetStickyTaskQueueRequest(namespace=temporal.namespace, execution=execution),
                    timeout=_RPC_TIMEOUT,
                )
            for activity_id in held:
                attempt = temporal.get_async_activity_handle(
                    workflow_id=session, run_id=run.run_id, activity_id=activity_id
                )
                await attempt.fail(_worker_lost(), rpc_timeout=_RPC_TIMEOUT)
            await self._workflow_tasks.fail_if_held(run.raw_description, lost)
        except RPCError as error:
            if error.status != RPCStatusCode.NOT_FOUND:  # it has moved on by itself
                raise


def _worker_lost() -> ApplicationError:
    return ApplicationError(
        "The worker was lost.",
        type="WorkerLost",
        next_retry_delay=timedelta(milliseconds=1),
        category=ApplicationErrorCategory.BENIGN,
    )
