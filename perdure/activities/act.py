"""Advancing one tool call: validate, check permission, apply the decision, execute, record."""

import asyncio
import json
import math
import time
from functools import partial
from typing import Any, cast
from uuid import NAMESPACE_OID, uuid5

from perdure import metrics, tracing
from perdure.activities.cancellation_guards import as_ordinary_failures, uninterrupted
from perdure.activities.offloading import truncate
from perdure.activities.permission_check import PermissionCheck
from perdure.activities.running_steps import Step
from perdure.activities.runtime import Runtime
from perdure.activities.step_ownership import StepKillsWorkers
from perdure.activities.tool_execution import Execution, ToolOutcome
from perdure.agent import AgentTool
from perdure.contracts.internal import ActRequest
from perdure.core import calls
from perdure.core.arguments import dump_json
from perdure.core.base_record import Json
from perdure.core.calls import MAY_HAVE_RUN, CallRecord, Change, Claim
from perdure.core.errors import InputRefused, OutcomeUnknown, PerdureError
from perdure.core.messages import (
    CallState,
    Msg,
    Output,
    ResultState,
    ToolResultBlock,
    text_of,
)
from perdure.core.results import FinishedReason
from perdure.core.state import CallOutline, SubAgent
from perdure.core.text import clip
from perdure.log import log
from perdure.middleware import ToolRequest
from perdure.redaction import describe, traceback_of
from perdure.store import tool_calls
from perdure.store.attempts import StepId
from perdure.store.documents import Superseded
from perdure.store.message_queue import ReplyInput
from perdure.store.tool_calls import CallInputs
from perdure.store.transaction import fence_of
from perdure.tools.base import StepKind, Tool, ToolContext
from perdure.tools.inputs import read_input
from perdure.tools.structured_output import StructuredTool
from perdure.tools.validation.time_limit import run_check

_RETRY_DELAY, _LONGEST_RETRY_DELAY = 0.2, 30.0
_LATE_RESULT_BYTES = 100_000
_STOPPED = {
    "length": "reached its model's output limit, so this answer is cut off (stop_reason: length).",
    "refusal": "ended with its model's refusal, not with an answer (stop_reason: refusal).",
    "empty": "gave an empty answer (stop_reason: empty).",
}
_late_writes: set[asyncio.Task[None]] = set()


async def act(rt: Runtime, request: ActRequest) -> CallOutline:
    async def load() -> "_Attempt":
        ids = (request.reply_id, request.call_id)
        inputs = await rt.store.read(tool_calls.call_inputs, *ids, request.version)
        await rt.hand_back_if_lacking(inputs.reply.agents)
        return _Attempt(rt, inputs)

    async def advance() -> CallRecord:
        return await (await load()).advance(request.child_closed)

    async def patience() -> float:
        return await (await load()).patience()

    id = StepId(request.reply_id, fence_of(request.call_id))
    try:
        call = await rt.steps.run(Step(id=id, what="The call", patience=patience), advance)
    except StepKillsWorkers as error:
        call = await (await load()).give_up(str(error))
    log().info("tool call", tool=call.name, state=str(call.result or call.state))
    return call.outline()


class _Attempt:
    def __init__(self, rt: Runtime, inputs: CallInputs) -> None:
        self._rt, self._reply, self._rules = rt, inputs.reply, inputs.rules
        self._call = inputs.call
        self._agent = rt.agent_for(self._reply)
        self._kind = StepKind.RUN
        self._buffer = rt.buffer(self._reply.id, fence_of(self._call.id))
        self._ctx = rt.context(self._reply, inputs.metadata, self._buffer.emit)
        # The same for this call wherever and whenever it runs.
        self._key = uuid5(
            NAMESPACE_OID, json.dumps([self._reply.session, self._reply.id, self._call.id])
        )

    async def patience(self) -> float:
        """How long the call is left to a blocked worker: if nobody may repeat it, its timeout."""
        if not (claim := self._call.claim) or claim.repeatable:
            return 0
        tool, _ = await self._find_tool()
        return (tool and tool.timeout) or math.inf

    async def give_up(self, why: str) -> CallRecord:
        log().error(why, tool=self._call.name)
        if not self._call.can_advance:
            return self._call
        return await self._fail(f"{why} {MAY_HAVE_RUN}" if self._call.claim else why)

    async def advance(self, child_closed: bool) -> CallRecord:
        call = self._call
        if not call.can_advance:
            return call
        if call.child:
            return await self._collect(call.child, child_closed)
        tool, missing = await self._find_tool()
        if call.claim and not (call.claim.repeatable and (tool is None or tool.is_idempotent)):
            return await self._commit(
                self._mark_outcome_unknown(tool, "its worker was lost while it ran")
            )
        if tool is None:
            return await self._fail(missing)
        self._kind = tool._step_kind
        try:
            if call.flaw:
                raise InputRefused(call.flaw)
            read = partial(read_input, tool, call.input, self._rt.limits)
            input, text = await run_check(
                read, self._rt.limits, size=len(call.input), reply_id=self._reply.id
            )
            # The call's next change stores any repair, so approvers and executors see it too.
            call = self._call = call.with_valid_input(text)
            with as_ordinary_failures():
                is_exempt = self._kind is StepKind.OUTPUT
                held_back = None if is_exempt else await self._check_permission(tool, input)
        except InputRefused as error:
            return await self._fail(f"Invalid input for {call.name}, so it did not run: {error}")
        except Exception as error:
            why, traceback = tool.mask_error(describe(error)), tool.mask_error(traceback_of(error))
            log().error("tool check raised", error=why, traceback=traceback)
            return await self._fail(f"{call.name} did not run: its checks raised {why}")

        return await (self._commit(held_back) if held_back else self._perform(tool, input))

    async def _perform(self, tool: Tool, input: Json) -> CallRecord:
        match self._kind:
            case StepKind.RUN | StepKind.PAGE:
                return await self._execute(tool, input)
            case StepKind.EXTERNAL:
                timeout = tool.external_timeout or self._agent.external_timeout
                return await self._commit(calls.submit(self._call, _deadline(timeout)))
            case StepKind.SUB_AGENT:
                return await self._delegate(cast(AgentTool, tool), input["task"])
            case StepKind.OUTPUT:
                value_of = partial(cast(StructuredTool, tool).value_of, input)
                return await self._conclude(await run_check(value_of, None))

    async def _collect(self, child: SubAgent, child_closed: bool) -> CallRecord:
        """Turn a sub-agent's result into this call's, if it has one."""
        result = await self._rt.store.write(tool_calls.child_result, child.id, child_closed)
        if result is None:
            return (
                await self._fail(f"{child.agent} could not start.") if child_closed else self._call
            )
        if result.finished_reason != FinishedReason.COMPLETED:
            report = f"{child.agent} ended as {result.finished_reason}. {result.text}"
            if last_text := await self._rt.store.read(tool_calls.last_text, child.id):
                report += f"\nIts last text was:\n{last_text}"
            return await self._commit(await self._finish(ResultState.ERROR, unsent=report))
        # An answer that was written out may have a code fence, or slips that were repaired.
        text = result.text if result.output is None else dump_json(result.output)
        notice = f"[{child.agent} {_STOPPED[result.stop_reason]}]" if result.stop_reason else ""
        return await self._commit(await self._finish(ResultState.SUCCESS, notice, unsent=text))

    async def _find_tool(self) -> tuple[Tool | None, str]:
        """The tool, or what to tell the model."""
        name = self._call.name
        for tool in self._agent.tools:  # these do not depend on any server being up
            if isinstance(tool, Tool) and tool.name == name:
                return tool, ""
        try:
            tools = await self._rt.tools(self._agent, has_offloads=True)
        except PerdureError as error:
            return None, f"{name} is unavailable: {error}"
        if name not in tools:
            await self._rt.hand_back_if_lacking(self._reply.agents, (self._agent.name, name))
        return tools.get(name), f"There is no tool {name!r}. Call one of those that you were given."

    async def _check_permission(self, tool: Tool, input: Json) -> Change | None:
        """What becomes of the call, if it may not go ahead."""
        call = self._call
        ancestors = [self._rt.agent_for(ancestor) for ancestor in self._reply.progress.ancestors]
        check = PermissionCheck(self._agent, ancestors, self._rules, tool, input)
        if call.state == CallState.PENDING:
            behavior, reason = await check.decide()
        elif call.is_edited and not call.claim and await check.meets_deny_rule():
            behavior, reason = "deny", "A deny rule covers the edited input."
        else:
            return None
        if behavior == "deny":
            notice = f"Permission to use {call.name} was denied. {reason}".strip()
            return calls.finish(call, ResultState.DENIED, notice)
        if behavior == "ask":
            return calls.ask(call, check.suggested_rules(), self._confirm_deadline(tool))
        return None

    async def _conclude(self, output: Any) -> CallRecord:
        change = calls.finish(self._call.but(final=True), ResultState.SUCCESS, "Answer recorded.")
        text = dump_json(output)
        return await self._rt.store.write(
            tool_calls.conclude, self._buffer.batch(), change, output, text
        )

    async def _delegate(self, tool: AgentTool, task: str) -> CallRecord:
        limits, agent = self._rt.limits, tool.agent
        if len(self._reply.progress.ancestors) >= limits.subagent_depth:
            return await self._fail(str(limits.exceeded("subagent_depth", "A further sub-agent")))
        child = SubAgent(
            agent=agent.name, id=f"{agent.name}-{self._key.hex}", local=agent.execution == "local"
        )
        reply_input = ReplyInput(messages=[Msg(content=task)], metadata=self._ctx.metadata)
        change = calls.delegate(self._call, child)
        return await self._rt.store.write(
            tool_calls.delegate, self._buffer.batch(), change, reply_input
        )

    async def _execute(self, tool: Tool, input: Json) -> CallRecord:
        store = self._rt.store
        start = calls.start(
            self._call, Claim(token=self._buffer.token, repeatable=tool.is_idempotent)
        )
        write = store.write if tool.is_idempotent else store.write_durably
        self._call = await write(tool_calls.advance, self._buffer.batch(), start)
        if self._call != start.call:
            return self._call

        for retry in range(tool.retries + 1):
            if retry:
                await asyncio.sleep(
                    min(_RETRY_DELAY * 2 ** min(retry - 1, 10), _LONGEST_RETRY_DELAY)
                )
                self._buffer.emit([calls.result_start(self._call)])
            execution, outcome = await self._run_once(tool, input)
            if outcome not in (ToolOutcome.RAISED, ToolOutcome.TIMED_OUT):
                break
        call = await uninterrupted(self._record(tool, execution, outcome))
        if outcome is ToolOutcome.MIDDLEWARE_RAISED and isinstance(execution.error, Exception):
            raise execution.error
        return call

    async def _run_once(self, tool: Tool, input: Json) -> tuple[Execution, ToolOutcome]:
        call = self._call
        ctx = ToolContext(
            **vars(self._ctx),
            call_id=call.id,
            idempotency_key=str(self._key),
            working_directories=self._agent.working_directories,
        )
        execution = Execution(tool, ctx, self._ctx, self._buffer, self._rt.limits)
        began = time.monotonic()
        with tracing.tool_span(self._reply.progress.trace, call.name, call.id) as mark_failed:
            outcome = await execution.run(
                ToolRequest(call.id, call.name, input), self._agent.middleware
            )
            if outcome is ToolOutcome.RAISED and (error := execution.error):
                why, traceback = (
                    tool.mask_error(describe(error)),
                    tool.mask_error(traceback_of(error)),
                )
                log().warning("tool raised", error=why, traceback=traceback)
                mark_failed(type(error).__name__)
            elif outcome is not ToolOutcome.RETURNED:
                mark_failed(outcome.name.lower())
        metrics.tool_ran(
            self._agent.name, tool.name, outcome.name.lower(), time.monotonic() - began
        )
        return execution, outcome

    async def _record(self, tool: Tool, execution: Execution, outcome: ToolOutcome) -> CallRecord:
        """Commit how the run ended. If the call was given up on, keep any result aside."""
        keep = partial(self._keep_late_result, self._call.id)
        try:
            if outcome is ToolOutcome.CANCELLED and not await self._rt.is_stopping(self._reply.id):
                raise Superseded(self._call.id)
            change = await self._change_for(tool, execution, outcome)
            call = await self._commit(change)
        except BaseException:
            execution.on_late_result(keep)
            raise
        if call != change.call or outcome is ToolOutcome.TIMED_OUT or not execution.stopped:
            execution.on_late_result(keep)
        return call

    async def _change_for(self, tool: Tool, execution: Execution, outcome: ToolOutcome) -> Change:
        finish = partial(self._finish, sent=execution.output, metadata=execution.metadata)
        error = clip(tool.mask_error(describe(execution.error)), 4000) if execution.error else ""
        if outcome is ToolOutcome.RETURNED:
            past = execution.cut_off
            return await finish(execution.state, f"[Cut off. {past}]" if past else "")
        if outcome is ToolOutcome.CANCELLED:
            return await finish(ResultState.INTERRUPTED, _interruption_notice(tool, execution))
        if outcome is ToolOutcome.TIMED_OUT:
            error = f"{tool.name} timed out after {tool.timeout:g} s"
        unsure = outcome is ToolOutcome.TIMED_OUT or isinstance(execution.error, OutcomeUnknown)
        if unsure and not tool.is_idempotent:
            return self._mark_outcome_unknown(tool, error, await self._truncate(execution.output))
        return await finish(ResultState.ERROR, error)

    def _mark_outcome_unknown(self, tool: Tool | None, why: str, kept: Output = "") -> Change:
        log().warning("tool outcome unknown", tool=self._call.name, why=why)
        metrics.outcome_unknown(self._agent.name, self._call.name)
        if tool is None:
            return calls.mark_outcome_unknown(self._call, why, "report", None)
        return calls.mark_outcome_unknown(
            self._call, why, tool.on_unknown, self._confirm_deadline(tool), kept
        )

    async def _finish(
        self,
        state: ResultState,
        notice: str = "",
        *,
        sent: Output = "",
        unsent: Output = "",
        metadata: Json | None = None,
    ) -> Change:
        kept = await self._truncate(sent or unsent, state)
        return calls.finish(self._call, state, notice, kept=kept, unsent=unsent, metadata=metadata)

    async def _truncate(self, output: Output, state: ResultState = ResultState.ERROR) -> Output:
        if self._kind is StepKind.PAGE:
            return output
        result = ToolResultBlock(id=self._call.id, name=self._call.name, output=output, state=state)
        return await truncate(self._agent, self._rt.offloader(self._agent), self._ctx, result)

    async def _fail(self, notice: str) -> CallRecord:
        return await self._commit(calls.finish(self._call, ResultState.ERROR, clip(notice, 4000)))

    async def _commit(self, change: Change) -> CallRecord:
        return await self._rt.store.write(tool_calls.advance, self._buffer.batch(), change)

    def _confirm_deadline(self, tool: Tool) -> float | None:
        return _deadline(tool.confirm_timeout or self._agent.confirm_timeout)

    def _keep_late_result(self, call_id: str, output: Output) -> None:
        log().warning("tool returned after its call was given up on", tool=self._call.name)
        text, session = clip(text_of(output), _LATE_RESULT_BYTES), self._reply.root_session
        write = self._rt.store.write(tool_calls.keep_late_result, session, call_id, text)
        _late_writes.add(task := asyncio.create_task(write))
        task.add_done_callback(_late_writes.discard)


def _interruption_notice(tool: Tool, execution: Execution) -> str:
    if execution.returned:
        return "The call was interrupted, but the tool had returned by the time it could stop."
    if not execution.stopped:
        return f"The call was interrupted, but the tool could not be stopped. {MAY_HAVE_RUN}"
    return "The call was interrupted." + ("" if tool.is_read_only else f" {MAY_HAVE_RUN}")


def _deadline(timeout: float | None) -> float | None:
    return timeout and time.time() + timeout
