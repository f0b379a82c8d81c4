"""Advancing one tool call: validate, check permission, apply the decision, execute, record."""

import math
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, cast

from perdure.activities.tool import (
    handoff_calls,
    hidden_calls,
    host_affinity,
    sub_agent_calls,
    task_calls,
)
from perdure.activities.tool.admission import admit
from perdure.activities.tool.call_attempt import CallAttempt
from perdure.activities.tool.claim_and_run import claim_and_run
from perdure.contracts.internal import ActRequest, Elsewhere
from perdure.core import calls, suspensions, tasks
from perdure.core.base_record import Json
from perdure.core.calls import MAY_HAVE_RUN, CallRecord, Change
from perdure.core.errors import InputRefused, PerdureError
from perdure.core.messages import ResultState
from perdure.core.safety.doubts import WORKER_LOST
from perdure.core.safety.restores import RESTORED
from perdure.core.state import CallOutline
from perdure.core.turns.arguments import dump_json
from perdure.core.waits import WaitKind
from perdure.observability.log import log
from perdure.observability.redaction import describe, traceback_of
from perdure.runtime.cancellation_guards import as_ordinary_failures
from perdure.runtime.running_steps import TaskStopped
from perdure.runtime.runtime import Runtime
from perdure.runtime.step import NotAhead, Step
from perdure.store.documents import EventBatch
from perdure.store.replies import tool_calls
from perdure.store.replies.tool_calls import CallInputs, JudgeAgain
from perdure.store.transaction import Transaction
from perdure.store.workers.attempts import StepId
from perdure.tools.base import StepKind, Tool
from perdure.tools.handoff import HandoffTool
from perdure.tools.inputs import ValidInput, read_input
from perdure.tools.structured_output import StructuredTool
from perdure.tools.sub_agent import AgentTool
from perdure.tools.undo_tool import undo_tool
from perdure.tools.validation.time_limit import run_check
from perdure.tools.waiting import SleepTool


def call_step(request: ActRequest) -> Step:
    def begin(tx: Transaction, batch: EventBatch) -> CallInputs:
        inputs = tool_calls.call_inputs(tx, request.reply_id, request.call_id, request.version)
        inputs.reply.check_not_failed(batch.step)
        return inputs

    return Step(id=StepId.of_call(request.reply_id, request.call_id), what="The call", begin=begin)


async def act(
    rt: Runtime, request: ActRequest, step: Step | None = None
) -> CallOutline | Elsewhere:
    # This comes before the step is taken, which would clear the count of the workers it has killed.
    if request.is_pinned and (diverted := await host_affinity.divert(rt, request)):
        return diverted

    async def read() -> CallInputs:
        ids = (request.reply_id, request.call_id)
        return await rt.store.read(tool_calls.call_inputs, *ids, request.version)

    async def advance() -> CallRecord:
        while True:
            if not rt.guard.is_sure_of((inputs := await rt.steps.inputs()).grounds.footing):
                await rt.guard.until_checked()
                continue
            with suppress(JudgeAgain):
                return await _advance(await attempt_at(rt, inputs), request.child_closed)

    async def blocked_timeout() -> float:
        """How long the call is left to a blocked worker: if nobody may repeat it, its timeout."""
        inputs = await read()
        if not (claim := inputs.call.claim) or claim.repeatable:
            return 0
        tool, _ = await find_tool(await attempt_at(rt, inputs))
        return (tool and tool.timeout) or math.inf

    async def give_up(why: str) -> CallRecord:
        # It may be `configure` that kills workers, so no agent is looked up.
        return await _give_up(CallAttempt(rt, await read(), []), why)

    step = replace(step or call_step(request), blocked_timeout=blocked_timeout, give_up=give_up)
    call = None
    while call is None:
        with suppress(TaskStopped):  # the next round finds its result, or gives it one
            call = await rt.steps.run(step, advance)
    log().info("tool call", tool=call.name, state=str(call.result or call.state))
    return call.outline()


async def attempt_at(rt: Runtime, inputs: CallInputs) -> CallAttempt:
    if (original := inputs.original) and (undoing := inputs.call.undoes):
        await rt.hand_back_if_lacking([*original.reply.agents[:-1], undoing.agent])
        agents = await rt.agents.lineage(original.reply, original.details, undoing.agent)
        return CallAttempt(rt, inputs, agents)
    return CallAttempt(rt, inputs, await rt.agents_for(inputs.reply, inputs.details))


async def find_tool(attempt: CallAttempt) -> tuple[Tool | None, str]:
    """The tool, and what to tell the model if there is none, or if its input is invalid."""
    if not ((original := attempt.inputs.original) and (undoing := attempt.call.undoes)):
        return await _tool_named(attempt, attempt.call.name)
    tool, _ = await _tool_named(attempt, undoing.tool)
    if tool is None or tool._effects.undo is None:
        return None, f"Agent {undoing.agent!r} no longer has a tool {undoing.tool!r} with an undo."
    # Given no receipt, an undo might reverse nothing, and would free the key all the same.
    if original.output is None and tool._effects.undo_needs_output:
        return None, (
            f"The undo of {undoing.tool} needs the call's output, and nobody gave that when its "
            "doubt was settled. Reverse it by hand."
        )
    return undo_tool(tool, original.output), ""


async def _tool_named(attempt: CallAttempt, name: str) -> tuple[Tool | None, str]:
    rt, agent = attempt.rt, attempt.agent
    for entry in agent._listed_tools:  # these do not depend on any server being up
        if isinstance(entry, Tool) and entry.name == name:
            return entry, ""
    if (hidden := agent._hidden) and name in hidden._fixed:
        return await hidden_calls.find(attempt, hidden, name)
    try:
        tools = await rt.tools(agent, attempt.ctx, has_offloads=True)
    except PerdureError as error:
        return None, f"{name} is unavailable: {error}"
    if name in tools:
        return tools[name], ""
    tool, advice = None, f"There is no tool {name!r}. Call one of those that you were given."
    if hidden:
        tool, advice = await hidden_calls.find(attempt, hidden, name)
    # A peer may well have a tool that `configure` has withheld from this reply.
    if tool is None and rt.agents.is_served(agent):
        await rt.hand_back_if_lacking(attempt.reply.agents, (agent.name, name))
    return tool, advice


async def validate(attempt: CallAttempt, tool: Tool, raw: str) -> ValidInput:
    limits = attempt.rt.limits
    read = partial(read_input, tool, raw, limits)
    return await run_check(read, limits, size=len(raw), reply_id=attempt.reply.id)


async def _give_up(attempt: CallAttempt, why: str) -> CallRecord:
    log().error(why, tool=attempt.call.name)
    if not attempt.call.can_advance:
        return attempt.call
    if attempt.call.was_entered and not attempt.call.read_only:
        attempt.call, why = attempt.call.but(cause=WORKER_LOST), f"{why} {MAY_HAVE_RUN}"
    return await attempt.fail(why)


async def _advance(attempt: CallAttempt, child_closed: bool) -> CallRecord:
    call = attempt.call
    if not call.can_advance:
        return call
    if call.child:
        return await sub_agent_calls.collect(attempt, call.child, child_closed)
    if attempt.reply.is_stopping_task(call.id):
        return await attempt.commit(calls.close(call))
    tool, advice = await find_tool(attempt)
    is_ahead = attempt.rt.steps.current().is_ahead
    if is_ahead and not (tool and _only_reads(tool)):
        raise NotAhead
    if (claim := call.claim) and claim.was_entered:
        if not (claim.repeatable and (tool is None or tool.is_idempotent)):
            return await attempt.commit(attempt.mark_outcome_unknown(tool, WORKER_LOST))
        if not claim.is_postponed:
            attempt.call = call = call.but(cause=WORKER_LOST)
    if tool is None:
        return await attempt.fail(advice)
    attempt.kind = tool._step_kind
    try:
        if call.flaw:
            raise InputRefused(call.flaw)
        input, text = await validate(attempt, tool, call.input)
        with as_ordinary_failures():
            # The call's next change stores any repair, so approvers and executors see it too.
            attempt.call = call.with_valid_input(text).but(read_only=tool._is_no_effect(input))
            is_split = tasks.can_split(call) and tool._is_for_background(input)
            is_exempt = is_split or attempt.kind is StepKind.OUTPUT
            held_back = None if is_exempt else await admit(attempt, tool, input)
    except InputRefused as error:
        why = f"Invalid input for {call.name}, so it did not run: {error}"
        return await attempt.fail(why + advice)
    except Exception as error:
        why, traceback = tool.mask_error(describe(error)), tool.mask_error(traceback_of(error))
        log().error("tool check raised", error=why, traceback=traceback)
        return await attempt.fail(f"{call.name} did not run: its checks raised {why}")

    # A call asks only in its activity, so that the workflow knows of it before anyone answers.
    is_plain_read = attempt.call.read_only and not (held_back or is_split or attempt.call.terms)
    if is_ahead and not is_plain_read:
        raise NotAhead
    if not is_exempt and _may_have_run_unrecorded(attempt, held_back):
        attempt.call = calls.let_through(attempt.call, attempt.rt.store.now())
        return await attempt.commit(attempt.mark_outcome_unknown(tool, RESTORED))
    if held_back:
        return await attempt.commit(held_back, as_judged=True)
    return await (task_calls.start(attempt) if is_split else perform(attempt, tool, input))


def _only_reads(tool: Tool) -> bool:
    """A deploy may have changed the tool since the model proposed its call."""
    runs_here = tool._step_kind in (StepKind.RUN, StepKind.PAGE, StepKind.OUTPUT)
    return runs_here and tool.is_read_only and not tool._may_have_effects


def _may_have_run_unrecorded(attempt: CallAttempt, held_back: Change | None) -> bool:
    """Whether a restore may have lost its claim. A pause may be newer than that, unlike an ask."""
    wait = held_back and held_back.call.wait
    was_free = held_back is None or bool(wait and wait.kind is WaitKind.PAUSE)
    is_effect = attempt.kind is StepKind.RUN and not attempt.call.read_only
    is_unclaimed = is_effect and not attempt.call.was_entered
    return is_unclaimed and was_free and attempt.rt.guard.may_have_lost_attempt()


async def perform(attempt: CallAttempt, tool: Tool, input: Json) -> CallRecord:
    match attempt.kind:
        case StepKind.RUN | StepKind.PAGE:
            return await claim_and_run(attempt, tool, input)
        case StepKind.EXTERNAL:
            wait = attempt.wait(tool, WaitKind.RESULT)
            call = calls.let_through(attempt.call, attempt.rt.store.now())
            return await attempt.commit(calls.submit(call, wait), as_judged=True)
        case StepKind.SUB_AGENT:
            return await sub_agent_calls.delegate(attempt, cast(AgentTool, tool), input["task"])
        case StepKind.SLEEP:
            return await _sleep(attempt, cast(SleepTool, tool), input)
        case StepKind.QUESTION:
            return await _ask_user(attempt, tool)
        case StepKind.TASK:
            return await task_calls.tend(attempt, input)
        case StepKind.HANDOFF:
            return await handoff_calls.hand_off(attempt, cast(HandoffTool, tool).target)
        case StepKind.OUTPUT:
            value_of = partial(cast(StructuredTool, tool).value_of, input)
            return await _conclude(attempt, await run_check(value_of, None))


async def _conclude(attempt: CallAttempt, output: Any) -> CallRecord:
    change = calls.finish(attempt.call.but(final=True), ResultState.SUCCESS, "Answer recorded.")
    batch, text = attempt.buffer.batch(), dump_json(output)
    return await attempt.rt.store.write(tool_calls.conclude, batch, change, output, text)


async def _sleep(attempt: CallAttempt, tool: SleepTool, input: Json) -> CallRecord:
    call, now = attempt.call, attempt.rt.store.now()
    try:
        until = tool.wakes_at(input, now)
    except InputRefused as error:
        return await attempt.fail(f"Invalid input for {call.name}, so it did not run: {error}")
    if until <= now:
        return await attempt.commit(suspensions.wake(call, now))
    woken = suspensions.wake_early(call, now, until)
    return await attempt.commit(suspensions.sleep(call, until), if_steered=woken)


async def _ask_user(attempt: CallAttempt, tool: Tool) -> CallRecord:
    asked = calls.submit(attempt.call, attempt.wait(tool, WaitKind.QUESTION))
    notice = "The question was not put, since the user has just written. Read that first."
    skipped = calls.finish(attempt.call, ResultState.SUCCESS, notice)
    can_read = not attempt.reply.progress.ancestors
    return await attempt.commit(asked, if_steered=skipped if can_read else None)
