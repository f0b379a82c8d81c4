"""Serving agents: in a worker of their own, or in your Temporal worker."""

import asyncio
import os
import re
import signal
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, suppress
from datetime import timedelta
from functools import partial
from typing import Any, Self

import temporalio.client
import temporalio.worker
from temporalio.plugin import SimplePlugin
from temporalio.service import RPCError, RPCStatusCode
from temporalio.worker import WorkerConfig

from perdure import metrics
from perdure.activities import activities_for
from perdure.activities.couriers import couriers_for
from perdure.activities.model.spending import check_prices
from perdure.activities.tool.host_affinity import host_queue, resume_for_ever
from perdure.agent import Agent, by_name
from perdure.client.client import Client, for_worker
from perdure.client.erasing.duties import drop_snapshots_for_ever, retain_for_ever
from perdure.client.erasing.eraser import Eraser
from perdure.client.file_snapshots import expire_for_ever
from perdure.contracts.public import AGENT_ATTRIBUTE, STATUS_ATTRIBUTE
from perdure.core.backoff import Backoff
from perdure.core.base_record import new_id
from perdure.core.errors import ConfigurationError, StoreUnavailable
from perdure.core.records.session_records import AgentInfo
from perdure.models.base import Model
from perdure.observability.log import log
from perdure.observability.redaction import keep_secrets_of
from perdure.plumbing.background import first_of, in_background, keep_running
from perdure.replaying.runner import Runners
from perdure.runtime.liveness.continuity_guard import ContinuityGuard, refuse_a_copy
from perdure.runtime.liveness.lease import Lease
from perdure.runtime.liveness.recovery import Recovery
from perdure.runtime.load import pace_workflow_tasks
from perdure.runtime.notifications import HOOK_SECONDS
from perdure.runtime.rate_limiter import RateLimiter
from perdure.runtime.reply_agents import resources_of
from perdure.runtime.running_steps import Steps
from perdure.runtime.runtime import Runtime
from perdure.runtime.sweeper import Courier, Sweeper
from perdure.store.outbox import Destination
from perdure.store.search.indexing import index_for_ever
from perdure.store.workers import agent_registry
from perdure.store.workers.workers import Registration
from perdure.temporal import versioning as worker_versioning
from perdure.temporal.api import TemporalApi
from perdure.temporal.encryption import check_encrypts
from perdure.temporal.workflow_sandbox import knowing_contexts, passing_perdure_through
from perdure.tools.base import Tool
from perdure.tools.options import seconds
from perdure.workflows import WORKFLOWS

Duration = timedelta | float
_LEAST_SLOTS, _LEAST_CACHED = 2000, 1000
_HOST = re.compile(r"[ -~]{1,255}")
# The host's queue is served as the shared one is, in all that concerns activities.
_SHARED_WITH_HOST = (
    "identity",
    "interceptors",
    "deployment_config",
    "graceful_shutdown_timeout",
    "max_concurrent_activities",
    "max_heartbeat_throttle_interval",
)


class PerdurePlugin(SimplePlugin):
    """Adds agents to a Temporal worker: `Worker(..., plugins=[PerdurePlugin(client, agents)])`.

    Args:
        heartbeat_interval: How often a worker asks the store whether its work is interrupted.
        heartbeat_timeout: How long a silent worker keeps its work before another takes over.
        host: For agents with affinity. Workers with the same one must see the same files. By
            default it is the machine's name.
    """

    def __init__(
        self,
        client: Client,
        agents: Iterable[Agent],
        *,
        heartbeat_interval: Duration = 0.25,
        heartbeat_timeout: Duration = 5.0,
        host: str | None = None,
    ) -> None:
        self._host = socket.gethostname() if host is None else host
        if not (isinstance(self._host, str) and _HOST.fullmatch(self._host)):
            raise ConfigurationError(f"host is {host!r}. Give a name such as 'build-1'.")
        interval = seconds(heartbeat_interval, "heartbeat_interval") or 0
        timeout = seconds(heartbeat_timeout, "heartbeat_timeout") or 0
        if not 0 < interval <= timeout / 2:
            raise ConfigurationError("Make heartbeat_timeout at least twice heartbeat_interval.")
        self._given = [agents] if isinstance(agents, Agent) else list(agents)
        self._agents = by_name(self._given)
        if not self._agents:
            raise ConfigurationError("There are no agents to serve. Give at least one.")
        keep_secrets_of(os.environ)
        # The model of an agent with `configure` may only stand in for those of its tenants.
        for resource in resources_of(a for a in self._agents.values() if not a.configure).values():
            if isinstance(resource, Model):
                resource.check()
        check_prices(self._agents)
        self._client, self._task_queue = client, client.task_queue
        store, self._starter, self._home = for_worker(client)
        self._runtime = Runtime(store, self._agents, client.limits, timeout)
        self._runtime.home = self._home
        self._check_interval = interval
        self._max_concurrent: int | None = None
        self._paces_workflow_tasks = False
        self._is_ready = asyncio.Event()
        self._starter.output_types |= {name: a.output_type for name, a in self._agents.items()}
        self._activities = activities_for(self._runtime)
        self._host_worker: temporalio.worker.Worker | None = None
        super().__init__(
            "perdure",
            activities=self._activities,
            workflows=WORKFLOWS,
            workflow_runner=passing_perdure_through,
            run_context=self._serving,
        )

    def configure_worker(self, config: WorkerConfig) -> WorkerConfig:
        self._task_queue = self._runtime.agents.task_queue = config["task_queue"]
        temporal = config.get("client", self._client.temporal)
        check_encrypts(temporal, self._runtime.store.vault)
        self._meter = metrics.meter_of(temporal)
        self._runtime.api = TemporalApi(temporal, self._task_queue, self._runtime.fail_fast_store)
        self._runtime.grace = config.get("graceful_shutdown_timeout", timedelta()).total_seconds()
        # A step that runs ahead holds none of Temporal's slots, so Perdure counts the steps too.
        limits = (self._max_concurrent, config.get("max_concurrent_activities"))
        self._max_concurrent = min(filter(None, limits), default=None)
        self._identity = config.get("identity") or temporal.identity
        # Recovery is only as quick as the first of these, and the second must let each beat pass.
        if config.get("sticky_queue_schedule_to_start_timeout") == timedelta(seconds=10):
            config["sticky_queue_schedule_to_start_timeout"] = timedelta(seconds=1)
        if config.get("max_heartbeat_throttle_interval") == timedelta(seconds=60):
            lease = timedelta(seconds=self._runtime.lease_seconds)
            config["max_heartbeat_throttle_interval"] = lease / 2
        if not temporal.data_converter.external_storage:
            # Above 1, the SDK starts a task for each payload, even with nothing to fetch.
            config["max_workflow_task_external_storage_concurrency"] = 1
        worker_versioning.configure(config)
        given: dict[str, Any] = dict(config)
        self._host_options = {key: given[key] for key in _SHARED_WITH_HOST if key in given}
        self._host_options["identity"] = self._identity
        if self._paces_workflow_tasks:
            pace_workflow_tasks(config, self._runtime.load)
        config = super().configure_worker(config)
        runner = knowing_contexts(config["workflow_runner"], temporal.data_converter)
        return config | {"workflow_runner": runner}

    @asynccontextmanager
    async def _serving(self) -> AsyncIterator[None]:
        served = [
            AgentInfo(
                name=name,
                execution=agent.execution,
                is_sub_agent=agent not in self._given,
                retention=agent.retention,
            )
            for name, agent in self._agents.items()
        ]
        await self._runtime.store.write(agent_registry.register, self._task_queue, served)
        self._runtime.searchable = await has_search_attributes(self._client.temporal)
        async with AsyncExitStack() as stack:
            for resource in resources_of(self._agents.values()).values():
                stack.push_async_callback(resource.aclose)
            await self._join_peers(stack)
            if self._runtime.agents.has_affinity:
                await stack.enter_async_context(self._serving_host())
            if self._task_queue == self._client.task_queue:
                self._starter.served.append(self._agents)
                stack.callback(self._starter.served.remove, self._agents)
            log().info("worker started", queue=self._task_queue, agents=sorted(self._agents))
            self._is_ready.set()
            yield

    def _serving_host(self) -> temporalio.worker.Worker:
        self._host_worker = temporalio.worker.Worker(
            self._client.temporal,
            task_queue=host_queue(self._task_queue, self._host),
            activities=self._activities,
            **self._host_options,
        )
        return self._host_worker

    async def _join_peers(self, stack: AsyncExitStack) -> None:
        """Hold a lease for as long as any step runs, and recover the work of lost workers."""
        rt = self._runtime
        rt.worker = Registration(
            id=new_id(),
            identity=self._identity,
            task_queue=self._task_queue,
            host=self._host if rt.agents.has_affinity else None,
            lease_seconds=rt.lease_seconds,
            tools={
                name: sorted(tool.name for tool in agent.all_tools if isinstance(tool, Tool))
                for name, agent in self._agents.items()
            },
        )
        rt.steps = Steps(rt.api, rt.worker.id, self._max_concurrent)
        rt.limiter = RateLimiter(rt.store, rt.worker.id, self._max_concurrent)
        rt.guard = ContinuityGuard(rt.api, rt.worker)
        store, failures = rt.fail_fast_store, rt.worker.failures
        recovery = Recovery(self._client.temporal, store, self._task_queue, self._meter)
        lease = rt.limits.setup_seconds + 2 * HOOK_SECONDS
        replays = Runners(rt.store, rt.limits)
        of_replays = Courier(partial(replays.see_to, self._agents), Backoff(0.5, 10))
        couriers = couriers_for(rt) | {Destination.REPLAY: of_replays}
        couriers[Destination.ERASURE] = Courier(Eraser(rt.api, self._home).see_to, Backoff(0.5, 30))
        retentions = {name: one.retention for name, one in self._agents.items() if one.retention}
        loops: dict[str, Callable[[], Awaitable[None]]] = {
            "recovery": recovery.sweep_for_ever,
            "the watch for restores": rt.guard.watch_for_ever,
            "the outbox": Sweeper(store, rt.worker, couriers, lease).sweep_for_ever,
            "interrupts": partial(rt.steps.stop_as_told_for_ever, self._check_interval),
            "hosts": partial(resume_for_ever, store, rt.worker),
            "idle agents": partial(rt.agents.release_idle_for_ever, rt.steps.has_step_of),
            "the index of words": partial(index_for_ever, store, rt.worker.id),
            "snapshots of files": partial(expire_for_ever, self._home),
            "erased snapshots": partial(drop_snapshots_for_ever, store, self._home, rt.worker.id),
            "retention": partial(retain_for_ever, store, self._task_queue, retentions),
            "metrics": partial(metrics.report_for_ever, self._meter, store, failures),
        }
        await stack.enter_async_context(Lease(rt.store, rt.worker, recovery.on_lost).held())
        await stack.enter_async_context(rt.guard.standing())
        stack.push_async_callback(rt.agents.release_all)
        stack.push_async_callback(replays.close)
        for name, loop in loops.items():
            await stack.enter_async_context(in_background(keep_running(name, loop, failures)))
        stack.push_async_callback(rt.limiter.close)
        await stack.enter_async_context(rt.steps.serving(rt.grace))


class Worker:
    """Serves agents on the client's task queue: `await worker.run()`, or `async with worker`.

    Args:
        grace: How long running tools and model calls may go on once the worker is told to stop.
        max_concurrent: How many of them may run at once.
        **options: `PerdurePlugin`'s, and those of `temporalio.worker.Worker`.
    """

    def __init__(
        self,
        client: Client,
        agents: Iterable[Agent],
        *,
        grace: Duration = 30.0,
        max_concurrent: int = 1000,
        **options: Any,
    ) -> None:
        if not (isinstance(max_concurrent, int) and max_concurrent > 0):
            raise ConfigurationError(f"max_concurrent is {max_concurrent!r}. Give 1 or more.")
        own = {
            key: options.pop(key) for key in list(options) if key.startswith(("heartbeat_", "host"))
        }
        self._plugin = PerdurePlugin(client, agents, **own)
        self._client = client
        slots, cached = {}, _LEAST_CACHED
        if "tuner" not in options:
            self._plugin._max_concurrent = max_concurrent
            # Bookkeeping and workflow tasks must find a slot while every step's is taken, and
            # under local execution a step that waits for its turn holds one of each.
            ample = max(2 * max_concurrent, _LEAST_SLOTS)
            slots = {
                "activities": max_concurrent,
                "local_activities": ample,
                "workflow_tasks": ample,
            }
            # The SDK runs no more workflow tasks than it caches runs.
            if any(
                one.execution == "local" or one.configure for one in self._plugin._agents.values()
            ):
                cached = max(cached, max_concurrent + max_concurrent // 10)
                # Perdure cannot tell whether a workflow of the user's waits for the processor.
                self._plugin._paces_workflow_tasks = "workflows" not in options
        self._options: dict[str, Any] = {
            "task_queue": client.task_queue,
            "graceful_shutdown_timeout": timedelta(seconds=seconds(grace or None, "grace") or 0),
            **{f"max_concurrent_{kind}": number for kind, number in slots.items()},
            "max_cached_workflows": cached,
            **options,
            "plugins": [*options.get("plugins", ()), self._plugin],
        }

    async def run(self) -> None:
        """Serve until SIGTERM or SIGINT, or until cancelled; then stop gracefully."""
        loop, told_to_stop = asyncio.get_running_loop(), asyncio.Event()
        # The handlers go first, so that a second signal ends the process without the grace period.
        async with AsyncExitStack() as serving:
            with ExitStack() as handlers:
                for number in (signal.SIGTERM, signal.SIGINT):
                    with suppress(NotImplementedError, RuntimeError):  # Windows, or another thread
                        loop.add_signal_handler(number, told_to_stop.set)
                        handlers.callback(loop.remove_signal_handler, number)
                await serving.enter_async_context(self)
                await self._until(told_to_stop)
            log().info("worker stopping")

    async def __aenter__(self) -> Self:
        # Temporal's client keeps the place of a worker that fails to start, and refuses the next.
        await refuse_a_copy(self._client._store)
        self._plugin._is_ready.clear()
        self._plugin._host_worker = None
        self._worker = temporalio.worker.Worker(self._client.temporal, **self._options)
        self._running = asyncio.create_task(self._serve())
        try:
            await self._until(self._plugin._is_ready)
        except BaseException:
            self._running.cancel()
            raise
        return self

    async def __aexit__(self, *exception: object) -> None:
        if not self._running.done():
            await self._shut_down()
        await self._running

    async def _shut_down(self) -> None:
        both = filter(None, (self._worker, self._plugin._host_worker))
        await asyncio.gather(*(worker.shutdown() for worker in both))

    async def _serve(self) -> None:
        """A worker that lacks a key would take tasks from those that have it, so it stops."""
        guard = self._plugin._runtime.store.guard

        async def stop_for_want_of_a_key() -> None:
            await self._plugin._is_ready.wait()
            while not guard.refusal:
                await asyncio.sleep(0.25)
            log().error(f"{guard.refusal} This worker stops.")
            await self._shut_down()

        try:
            async with in_background(stop_for_want_of_a_key()):
                await self._worker.run()
        except StoreUnavailable:
            if not guard.refusal:
                raise
        if guard.refusal:
            raise guard.refusal

    async def _until(self, event: asyncio.Event) -> None:
        """Wait for an event, and raise what ends the worker meanwhile."""
        await first_of(asyncio.shield(self._running), event.wait())


async def has_search_attributes(temporal: temporalio.client.Client) -> bool:
    """Whether the namespace has ours. Setting one that it lacks would wedge a workflow."""
    query = f"{AGENT_ATTRIBUTE} = '-' AND {STATUS_ATTRIBUTE} = '-'"
    try:
        await temporal.count_workflows(query, rpc_timeout=timedelta(seconds=10))
    except RPCError as error:
        if error.status != RPCStatusCode.INVALID_ARGUMENT:
            log().warning("cannot tell whether the search attributes exist", error=str(error))
        return False
    return True
