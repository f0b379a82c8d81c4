"""Staying with a reply until it ends, or until it can go no further without someone else."""

import asyncio
import signal
from collections.abc import Awaitable, Callable
from typing import NoReturn

from perdure.cli.process.async_helpers import catching, first
from perdure.cli.terminal.event_display import View
from perdure.cli.terminal.prompts import CtrlC
from perdure.client import Reply
from perdure.contracts.public import Status
from perdure.core.errors import ReplyCancelled, ReplyFailed
from perdure.core.events import RequireExternalExecution, RequireUserConfirm
from perdure.core.messages import ToolCallBlock
from perdure.core.results import Result
from perdure.tools.outputs import as_json_data

# Says whether it has left the call waiting.
Decide = Callable[[Reply, ToolCallBlock, View], Awaitable[bool]]


class Follower:
    """Later events wait in the store while a question is open, so nothing prints over it."""

    def __init__(self, view: View, decide: Decide) -> None:
        self.interrupted = False
        """Whether the user has pressed Ctrl-C."""
        self._view, self._decide = view, decide
        self._handled = 0
        self._has_left_a_call = asyncio.Event()

    async def follow(self, opening: Awaitable[Reply]) -> Result | Status:
        """The result, or the status in which the reply is parked. Ctrl-C interrupts the reply."""
        with catching(signal.SIGINT) as self._ctrl_c:
            reply = await opening
            try:
                return await first(self._show(reply), self._park(reply), self._interrupt(reply))
            finally:
                self._view.pause()

    async def _show(self, reply: Reply) -> Result | Status:
        async for event in reply.events():
            self._view.take(event)
            if isinstance(event, RequireUserConfirm | RequireExternalExecution):
                for request in event.tool_calls:
                    await self._handle(reply, request)
            self._handled = event.offset
        try:
            result = await reply.result()
        except (ReplyFailed, ReplyCancelled) as ending:
            return ending.result
        # The output has its declared type if this process is the worker.
        return result.but(output=as_json_data(result.output))

    async def _handle(self, reply: Reply, request: ToolCallBlock) -> None:
        try:
            if not self._ctrl_c.is_set() and await self._decide(reply, request, self._view):
                self._has_left_a_call.set()
        except CtrlC:  # at a prompt it is a key, and no signal was sent
            signal.raise_signal(signal.SIGINT)
            await self._ctrl_c.wait()

    async def _park(self, reply: Reply) -> Status:
        await self._has_left_a_call.wait()
        while True:
            if await self._is_stuck(reply):
                await reply.wait()  # for answers that are on their way
                if status := await self._is_stuck(reply):
                    return status
            await asyncio.sleep(0.1)

    async def _is_stuck(self, reply: Reply) -> Status | None:
        status = await reply.status()
        is_stuck = status == "parked" and status.offset == self._handled
        return status if is_stuck and not self._ctrl_c.is_set() else None

    async def _interrupt(self, reply: Reply) -> NoReturn:
        await self._ctrl_c.wait()
        self.interrupted = True
        await reply.interrupt()
        while True:
            await asyncio.sleep(5)
            self._view.screen.say("Still stopping. Ctrl-C leaves.", style="dim")
