"""One run: start everything, let the users talk while the faults fall, then check."""

import asyncio
import time
from collections import Counter
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass

from temporalio.client import WorkflowFailureError

from perdure import Client
from tests.chaos.checks import OTHER, STUCK, Breach, check_session
from tests.chaos.faults import Faults
from tests.chaos.forking import ForkedWorker
from tests.chaos.ledger import FOLDER, Ledger
from tests.chaos.report import Report, recoveries
from tests.chaos.users import Users
from tests.support.postgres import PostgresServer
from tests.support.processes import ServerProcess

# After the last fault, a reply that has not ended within this long is stuck.
_SETTLING_SECONDS = 90


@dataclass(frozen=True)
class Settings:
    seed: int = 1
    kills: int = 200
    store: str = "sqlite"
    execution: str = "mixed"
    workers: int = 3
    users: int = 24
    seconds: float = 570
    interrupts: float = 0.15
    heartbeat_timeout: float = 5.0
    without_claim: bool = False


async def run(settings, folder):
    began, ledger = time.monotonic(), Ledger(folder)
    async with AsyncExitStack() as stack:
        postgres = stack.enter_context(PostgresServer()) if settings.store == "postgres" else None
        store = postgres.new_database() if postgres else f"sqlite:///{folder}/store.db"
        server = await stack.enter_async_context(ServerProcess(folder / "home"))
        client = await Client.connect(server.address, store=store, task_queue="chaos")
        await stack.enter_async_context(client)
        env = {
            "TEMPORAL_ADDRESS": server.address,
            "PERDURE_STORE": store,
            "PERDURE_TASK_QUEUE": "chaos",
            FOLDER: str(folder),
            "CHAOS_WITHOUT_CLAIM": "yes" if settings.without_claim else "",
        }
        workers = []
        for _ in range(settings.workers):
            worker = ForkedWorker(
                "tests.chaos.app", env, heartbeat_timeout=settings.heartbeat_timeout
            )
            workers.append(await stack.enter_async_context(worker))
        stack.callback(_keep_logs, workers, folder)

        users = Users(client, ledger, settings)
        faults = Faults(settings, ledger, workers, server, postgres)
        breaches = await _storm(users, faults, settings, began + settings.seconds)
        for session, watched in users.sessions.items():
            breaches += await check_session(client, session, watched, ledger.read())
        breaches += await _open_runs(client, users.sessions)
        return Report(
            seconds=time.monotonic() - began,
            kills=faults.kills,
            counts=users.counts + faults.counts + _work_done(users.sessions, ledger),
            recoveries=recoveries(faults.kills, faults.outages, users.sessions),
            breaches=breaches,
        )


async def _storm(users, faults, settings, deadline):
    talks = [asyncio.create_task(users.talk()) for _ in range(settings.users)]
    try:
        await faults.inflict(deadline)
        unarmed = await faults.unarmed_points()
        users.go_home = True
        done, waiting = await asyncio.wait(talks, timeout=_SETTLING_SECONDS)
    finally:
        for talk in talks:
            talk.cancel()
        await asyncio.wait(talks)
    errors = [repr(talk.exception()) for talk in done if talk.exception()]
    errors += [f"{len(waiting)} still waited at the end"] if waiting else []
    return [Breach(OTHER, "users", error) for error in errors] + [
        Breach(OTHER, "traps", f"no worker passed `{point}`; correct it in tests/chaos/traps.py")
        for point in unarmed
    ]


async def _open_runs(client, sessions):
    """A reply that has ended in the store must not leave its run, and so its session, busy."""
    breaches, deadline = [], time.monotonic() + 30
    for session in (session for session, watched in sessions.items() if watched):
        try:
            async with asyncio.timeout(max(deadline - time.monotonic(), 2)):
                with suppress(WorkflowFailureError):
                    await client.temporal.get_workflow_handle(session).result()
        except TimeoutError:
            breaches.append(Breach(STUCK, session, "its run is still open"))
    return breaches


def _work_done(sessions, ledger):
    replies = [one for watched in sessions.values() for one in watched]
    events = [event for one in replies for event in one.steady]
    asked = [call for event in events for call in getattr(event, "tool_calls", ())]
    ends = [event for event in events if event.type == "TOOL_RESULT_END"]
    return Counter(
        {
            "replies": len(replies),
            "events": len(events),
            "model requests": len(ledger.find("request")),
            "compressions": sum(event.type == "CONTEXT_COMPRESSED" for event in events),
            "tool calls": len(ends),
            "unknown, reported": sum(end.state == "error" for end in ends),
            "unknown, asked": sum(call.outcome_unknown for call in asked),
        }
    )


def _keep_logs(workers, folder):
    for number, worker in enumerate(workers):
        (folder / f"worker-{number}.log").write_text(worker.log)
