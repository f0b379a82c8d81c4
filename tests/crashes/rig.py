"""One reply of the chaos agents, with workers of its own to kill."""

import asyncio
from contextlib import AsyncExitStack, asynccontextmanager
from uuid import uuid4

from perdure import Client
from tests.chaos.checks import check_session
from tests.chaos.ledger import FOLDER, Ledger
from tests.chaos.plans import write_plan
from tests.chaos.traps import Traps
from tests.chaos.watching import Watched
from tests.support import migrated
from tests.support.common import results_of, until
from tests.support.processes import WorkerProcess

HEARTBEAT_TIMEOUT = 2
# For tests in which no worker is lost, so that none seems lost on a busy machine.
PATIENT = {"heartbeat_timeout": 60}


@asynccontextmanager
async def open_rig(folder, address, store, execution):
    async with AsyncExitStack() as stack:
        name = f"crash-{uuid4().hex}"
        migrated.create_unless_there(store)
        client = await Client.connect(address, store=store, task_queue=name)
        env = {"TEMPORAL_ADDRESS": address, "PERDURE_STORE": store, "PERDURE_TASK_QUEUE": name}
        yield Rig(stack, await stack.enter_async_context(client), folder, env, execution)


class Rig:
    def __init__(self, stack, client, folder, env, execution):
        self.client, self.session, self.env = client, client.task_queue, env
        self.ledger = Ledger(folder)
        self.traps = Traps(self.ledger)
        self.workers = []
        self._stack, self._execution = stack, execution

    async def add_worker(self, **options):
        env = self.env | {FOLDER: str(self.ledger.folder)}
        options = {"heartbeat_timeout": HEARTBEAT_TIMEOUT} | options
        self.workers.append(worker := WorkerProcess("tests.chaos.app", env, **options))
        return await self._stack.enter_async_context(worker)

    async def begin(self, *turns, **worker_options):
        """Start a worker, and on it a reply that makes the calls of these turns, then answers."""
        write_plan(self.ledger.folder, self.session, turns)
        self.worker = await self.add_worker(**worker_options)
        self.reply = await self.client.start(self._execution, "Go on.", session=self.session)
        self.watched = Watched(self.reply)
        self._following = asyncio.create_task(self.watched.follow())
        self._stack.callback(self._following.cancel)

    async def finish(self):
        """Wait for the end, assert every guarantee, and return the results by call id."""
        await until(lambda: self._following.done())
        self._following.result()
        async with asyncio.timeout(60):
            await self.client.temporal.get_workflow_handle(self.session).result()
        breaches = await check_session(
            self.client, self.session, [self.watched], self.ledger.read()
        )
        assert not breaches, breaches
        return await results_of(self.client, self.session)

    async def reached(self, point):
        await until(lambda: self.ledger.find("trapped", point=point))

    async def restart(self):
        self.worker.kill()
        await self.worker.start()

    async def revive(self):
        """Wait for a trap to kill the worker, then start it again."""
        assert await self.worker.exited() == -9
        await self.worker.start()

    async def seen(self, type, **fields):
        """The events of a kind that the subscriber has, once there is one."""

        def matches(event):
            return event.type == type and dict(event).items() >= fields.items()

        return await until(lambda: list(filter(matches, self.watched.steady)))

    async def waiting(self, call_id, rerun=0):
        async def find():
            pending = await self.client.pending(self.session)
            return next((c for c in pending if (c.id, c.rerun) == (call_id, rerun)), None)

        return await until(find)

    async def approve(self, call_id, rerun=0, reply=None):
        await self.waiting(call_id, rerun)
        self.ledger.note("approval", session=self.session, call=call_id, rerun=rerun)
        return await (reply or self.reply).confirm(call_id, rerun=rerun or None)

    async def deny(self, call_id):
        self.ledger.note("denial", session=self.session, call=call_id)
        await self.reply.deny(call_id)

    async def submit(self, call_id, rerun=0):
        await self.waiting(call_id, rerun)
        self.ledger.note("submission", session=self.session, call=call_id, mark="by-hand")
        await self.reply.submit(call_id, "receipt:by-hand")

    def entries(self, call_id):
        return self.ledger.find("entry", call=call_id)

    async def late_result(self, call_id):
        calls = await self.client.calls(self.session)
        return next(call.late_result for call in calls if call.id == call_id)


def is_unknown(result):
    return result.state == "error" and result.metadata == {"outcome_unknown": True}
