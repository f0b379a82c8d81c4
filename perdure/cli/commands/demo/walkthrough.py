"""A reply parks, its worker is killed, and another worker finishes it."""

import asyncio
import os
import shlex
from asyncio.subprocess import Process
from contextlib import AsyncExitStack, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from platformdirs import user_data_path
from temporalio.service import RPCError

from perdure import settings
from perdure.cli.commands.demo import worker_process
from perdure.cli.process.exit_codes import Exit
from perdure.cli.terminal import prompts
from perdure.cli.terminal.approval_prompts import Decider
from perdure.cli.terminal.event_display import View
from perdure.cli.terminal.follow_reply import Follower
from perdure.cli.terminal.screen import count, out
from perdure.cli.terminal.user_input import signature
from perdure.client import Client, Reply
from perdure.core.base_record import new_id
from perdure.core.errors import PerdureError
from perdure.core.messages import ToolCallBlock
from perdure.core.records.results import FinishedReason, Result
from perdure.embedded.server import run_link
from perdure.embedded.server_record import read_record
from perdure.in_process import connected
from perdure.models.model_strings import EXAMPLE_MODEL, resolve_model

_REQUEST = "My teapot arrived broken. Please refund order 42."


async def tell(model: str | None, yes: bool) -> Exit:
    if model is None:
        out.say("The model is scripted; all else is real.")
        out.say(f"For a real one, add --model {EXAMPLE_MODEL}")
    else:
        resolve_model(model).check()
        out.say(f"The model is {model}.")
    if not (yes or prompts.can_ask()):
        out.say("There is no terminal to ask at, so the demo approves its own refund.")
    if "PERDURE_HOME" not in os.environ and not os.access(".", os.W_OK):
        os.environ["PERDURE_HOME"] = str(user_data_path("perdure") / "demo")
    asks = prompts.can_ask() and not yes
    # A queue and a session of its own keep the demo apart from whatever else uses the server.
    name = f"demo-{new_id()[:8]}"
    async with connected(task_queue=name) as client:
        async with AsyncExitStack() as stack:
            code = await Story(client, name, model, asks, stack).play()
        if code != Exit.CTRL_C:
            await _point_to_ui(client, name, linger=asks)
    return code


class Story(Decider):
    """Answers as `perdure run` does, but kills the worker before it answers the first call."""

    def __init__(
        self, client: Client, session: str, model: str | None, asks: bool, stack: AsyncExitStack
    ) -> None:
        super().__init__(yes=not asks, by=signature(None))
        self._client, self._session, self._model, self._stack = client, session, model, stack
        self._ledger = Path(stack.enter_context(TemporaryDirectory()), "ledger")
        self._workers: list[Process] = []
        self._steps = 0

    async def play(self) -> Exit:
        self._ledger.touch()
        await self._start_worker("Start a worker")
        self._step("Ask for a refund")
        out.say(("> ", "bold"), _REQUEST)
        follower = Follower(self._client, View(out), self)
        try:
            opening = self._client.start("support", _REQUEST, session=self._session)
            outcome = await follower.follow(opening)
        finally:
            await self._end_reply()
        if follower.interrupted:
            return Exit.CTRL_C
        if not isinstance(outcome, Result):
            out.say("Nobody answered, so the demo ends here.")
            return Exit.UNFINISHED
        if outcome.finished_reason != FinishedReason.COMPLETED:
            raise PerdureError(outcome.text)
        if len(self._workers) == 1:
            raise PerdureError("The model never asked to refund. Try again, or try another model.")
        self._read_ledger()
        return Exit.OK

    async def _end_reply(self) -> None:
        """No worker will serve this queue again, so leave no reply open on it."""
        with suppress(PerdureError, RPCError, TimeoutError):
            async with asyncio.timeout(10):
                reply = await self._client.reply(self._session)
                if await reply.status() != "ended":
                    await self._client.temporal.get_workflow_handle(self._session).terminate()
                    await reply.result()

    async def decide(self, reply: Reply, request: ToolCallBlock, view: View) -> bool:
        if len(self._workers) == 1:
            await reply.wait()
            view.pause()
            out.say(f"The agent wants to call {request.name}, which needs approval. It parks.")
            await self._kill_worker(reply)
            await self._start_worker("Start another worker")
            self._step("Answer the call that the dead worker left")
        return await super().decide(reply, request, view)

    async def _start_worker(self, title: str) -> None:
        self._step(title)
        running = worker_process.running(self._client, "agent", str(self._ledger), self._model)
        self._workers.append(worker := await self._stack.enter_async_context(running))
        out.say(f"Process {worker.pid} is serving the agent.")

    async def _kill_worker(self, reply: Reply) -> None:
        self._step("Kill the worker")
        worker = self._workers[0]
        worker.kill()
        await worker.wait()
        status = await reply.status()
        out.say(f"Process {worker.pid} got SIGKILL, and is gone. The reply is {status.status}.")

    def _read_ledger(self) -> None:
        self._step("Read the ledger, to which the tool adds a line whenever it runs")
        payments = self._ledger.read_text(encoding="utf-8").splitlines()
        out.quote(payments)
        if len(payments) == 1:
            out.say("The refund was paid once.", style="bold green")
        else:
            out.say(f"It holds {count(len(payments), 'payment')}.", style="bold")

    def _step(self, title: str) -> None:
        self._steps += 1
        out.line()
        out.say(f"{self._steps}. {title}", style="bold magenta")


async def _point_to_ui(client: Client, session: str, *, linger: bool) -> None:
    out.line()
    server = read_record(settings.home())
    if not (server and server.address == client.temporal.service_client.config.target_host):
        out.say(f"In your Temporal server's web UI, the run is the workflow {session}.")
        return
    out.say("See the run at ", (run_link(server, client.temporal.namespace, session), "cyan"))
    if linger:
        with suppress(prompts.CtrlC, EOFError):
            await prompts.ask("The web UI stays up until you press Enter. ")
    home = os.environ.get("PERDURE_HOME")
    again = f"PERDURE_HOME={shlex.quote(home)} perdure dev" if home else "perdure dev"
    out.say(f"To open that link later, run `{again}` in this folder.")
