"""One attempt at a tool call: what it has to hand, and the ways in which it moves the call on."""

import json
from collections.abc import Sequence
from uuid import NAMESPACE_OID, uuid5

from perdure import metrics
from perdure.activities.tool.permission_check import default_role
from perdure.agent import Agent
from perdure.core import calls
from perdure.core.base_record import Json
from perdure.core.calls import CallRecord, Change
from perdure.core.messages import Output, ResultState, ToolResultBlock
from perdure.core.safety import doubts
from perdure.core.text import clip
from perdure.core.waits import Wait, WaitKind
from perdure.observability.log import log
from perdure.runtime.offloading import truncate
from perdure.runtime.runtime import Runtime
from perdure.store.feeds.event_writer import EventBuffer
from perdure.store.replies import tool_calls
from perdure.store.replies.tool_calls import CallInputs
from perdure.tools.base import StepKind, Tool


class CallAttempt:
    def __init__(self, rt: Runtime, inputs: CallInputs, agents: Sequence[Agent]) -> None:
        self.rt, self.inputs, self.agents = rt, inputs, agents
        self.reply, self.call = inputs.reply, inputs.call
        self.kind = StepKind.RUN
        self.was_entered = self.call.was_entered
        """Like the call's own, but a claim of this attempt's does not count until the tool does."""
        self.ctx = rt.context(self.reply, inputs.details, rt.steps.emitter())
        self.key = uuid5(
            NAMESPACE_OID, json.dumps([self.reply.session, self.reply.id, self.call.id])
        )
        """The same for this call wherever and whenever it runs."""

    @property
    def buffer(self) -> EventBuffer:
        return self.rt.steps.buffer()

    @property
    def agent(self) -> Agent:
        return self.agents[-1]

    def wait(self, tool: Tool, kind: WaitKind, role: str | None = None) -> Wait:
        """A wait for a person, with the deadline that the tool or its agent sets."""
        if kind is WaitKind.APPROVAL:
            timeout = tool.confirm_timeout or self.agent.confirm_timeout
        else:
            timeout = tool.external_timeout or self.agent.external_timeout
        return Wait(
            kind=kind,
            answered_by=role or default_role(self.agent, tool),
            until=timeout and self.rt.store.now() + timeout,
            input_schema=tool.input_schema,
        )

    def mark_outcome_unknown(self, tool: Tool | None, why: str, kept: Output = "") -> Change:
        call = self.call
        if call.read_only:
            return calls.finish(call, ResultState.ERROR, f"{call.name} failed: {why}.", kept=kept)
        log().warning("tool outcome unknown", tool=call.name, why=why)
        metrics.outcome_unknown(self.reply.agent, call.name)
        # Whoever has to approve the call also says whether it runs again.
        asks = tool is not None and tool.on_unknown == "ask"
        wait = self.wait(tool, WaitKind.APPROVAL, call.answered_by) if tool and asks else None
        return doubts.mark_outcome_unknown(call, why, wait, kept)

    async def finish(
        self,
        state: ResultState,
        notice: str = "",
        *,
        sent: Output = "",
        unsent: Output = "",
        metadata: Json | None = None,
        private: bool = False,
    ) -> Change:
        kept = await self.truncate(sent or unsent, state)
        return calls.finish(
            self.call, state, notice, kept=kept, unsent=unsent, metadata=metadata, private=private
        )

    async def truncate(self, output: Output, state: ResultState = ResultState.ERROR) -> Output:
        if self.kind is StepKind.PAGE:
            return output
        result = ToolResultBlock(id=self.call.id, name=self.call.name, output=output, state=state)
        return await truncate(self.agent, self.rt.offloader(self.agent), self.ctx, result)

    async def fail(self, notice: str) -> CallRecord:
        """The notice is for the model. It often quotes an exception, so it is always private."""
        failed = calls.finish(self.call, ResultState.ERROR, clip(notice, 4000), private=True)
        return await self.commit(failed)

    async def commit(
        self, change: Change, *, if_steered: Change | None = None, as_judged: bool = False
    ) -> CallRecord:
        """With `as_judged`, this raises `JudgeAgain` if the grounds of the change are gone."""
        grounds = self.inputs.grounds if as_judged else None
        if change.call.is_waiting:
            await self.rt.start_notifying(self.reply, self.agents)
        batch = self.buffer.batch()
        return await self.rt.store.write(tool_calls.advance, batch, change, if_steered, grounds)
