"""Running a permitted call: enter its deps, commit its claim, run the tool, record the result."""

import asyncio
import time
from functools import partial

from perdure import metrics, tracing
from perdure.activities.call_attempt import CallAttempt
from perdure.activities.cancellation_guards import uninterrupted
from perdure.activities.deps import DepsFailed, OpenDeps, open_deps
from perdure.activities.tool_execution import Execution, ToolOutcome
from perdure.core import calls, suspensions
from perdure.core.base_record import Json
from perdure.core.calls import MAY_HAVE_RUN, CallRecord, Change, Claim
from perdure.core.errors import OutcomeUnknown
from perdure.core.messages import Output, ResultState, text_of
from perdure.core.text import clip
from perdure.log import log
from perdure.middleware import ToolRequest
from perdure.redaction import describe, traceback_of
from perdure.store import tool_calls
from perdure.store.documents import Superseded
from perdure.tools.base import StepKind, Tool, ToolContext
from perdure.tools.waiting import Later

_RETRY_DELAY, _LONGEST_RETRY_DELAY = 0.2, 30.0
_LATE_RESULT_BYTES = 100_000
_WITHOUT_FAULT = (ToolOutcome.RETURNED, ToolOutcome.POSTPONED)
_late_writes: set[asyncio.Task[None]] = set()


async def claim_and_run(attempt: CallAttempt, tool: Tool, input: Json) -> CallRecord:
    deps = attempt.agent.deps if attempt.kind is StepKind.RUN else None
    for retry in range(tool.retries + 1):
        if retry:
            await asyncio.sleep(min(_RETRY_DELAY * 2 ** min(retry - 1, 10), _LONGEST_RETRY_DELAY))
            attempt.buffer.emit([calls.result_start(attempt.call)])
        try:
            async with (
                attempt.rt.permit(tool.rate_limit) as permit,
                open_deps(deps, attempt.ctx, attempt.rt.limits) as opened,
            ):
                if not (retry or await _claim(attempt, tool)):
                    opened.tool_error = Superseded(attempt.call.id)
                    return attempt.call
                execution, outcome = await _run_once(attempt, tool, input, opened)
                permit.outlasting = execution.outlasting
        except DepsFailed as error:
            again = " again" if attempt.call.claim else ""
            return await attempt.fail(f"{tool.name} did not run{again}. {error}")
        if outcome not in (ToolOutcome.RAISED, ToolOutcome.TIMED_OUT):
            break
    call = await uninterrupted(_record(attempt, tool, execution, outcome, opened.closing_error))
    if outcome is ToolOutcome.MIDDLEWARE_RAISED and isinstance(execution.error, Exception):
        raise execution.error
    return call


async def _claim(attempt: CallAttempt, tool: Tool) -> bool:
    """False if the call has moved on meanwhile."""
    store, buffer = attempt.rt.store, attempt.buffer
    start = calls.start(attempt.call, Claim(token=buffer.token, repeatable=tool.is_idempotent))
    write = store.write if tool.is_idempotent else store.write_durably
    attempt.call = await write(tool_calls.advance, buffer.batch(), start)
    return attempt.call == start.call


async def _run_once(
    attempt: CallAttempt, tool: Tool, input: Json, deps: OpenDeps
) -> tuple[Execution, ToolOutcome]:
    call, agent = attempt.call, attempt.agent
    ctx = ToolContext(
        **vars(attempt.ctx),
        call_id=call.id,
        idempotency_key=str(attempt.key),
        working_directories=agent.working_directories,
        deps=deps.value,
    )
    execution = Execution(tool, ctx, attempt.ctx, attempt.buffer, attempt.rt.limits)
    began = time.monotonic()
    with tracing.tool_span(attempt.reply.progress.trace, call.name, call.id) as mark_failed:
        outcome = await execution.run(ToolRequest(call.id, call.name, input), agent.middleware)
        if outcome is ToolOutcome.RAISED and (error := execution.error):
            why, traceback = tool.mask_error(describe(error)), tool.mask_error(traceback_of(error))
            log().warning("tool raised", error=why, traceback=traceback)
            mark_failed(type(error).__name__)
        elif outcome not in _WITHOUT_FAULT:
            mark_failed(outcome.name.lower())
    metrics.tool_ran(attempt.reply.agent, tool.name, outcome.name.lower(), time.monotonic() - began)
    if outcome not in _WITHOUT_FAULT:
        deps.tool_error = execution.error or asyncio.CancelledError()
        deps.is_tool_running = not execution.stopped
    return execution, outcome


async def _record(
    attempt: CallAttempt,
    tool: Tool,
    execution: Execution,
    outcome: ToolOutcome,
    closing_error: DepsFailed | None,
) -> CallRecord:
    """Commit how the run ended. If the call was given up on, keep any result aside."""
    keep = partial(_keep_late_result, attempt)
    try:
        if outcome is ToolOutcome.CANCELLED and not await attempt.rt.is_stopping(attempt.reply.id):
            raise Superseded(attempt.call.id)
        change = await _change_for(attempt, tool, execution, outcome, closing_error)
        call = await attempt.commit(change)
    except BaseException:
        execution.on_late_result(keep)
        raise
    if call != change.call or outcome is ToolOutcome.TIMED_OUT or not execution.stopped:
        execution.on_late_result(keep)
    return call


async def _change_for(
    attempt: CallAttempt,
    tool: Tool,
    execution: Execution,
    outcome: ToolOutcome,
    closing_error: DepsFailed | None,
) -> Change:
    finish = partial(attempt.finish, sent=execution.output, metadata=execution.metadata)
    error = clip(tool.mask_error(describe(execution.error)), 4000) if execution.error else ""
    if outcome in _WITHOUT_FAULT and closing_error:  # which may have been a failed commit
        cause = clip(str(closing_error), 4000)
        return await finish(
            ResultState.ERROR, f"After the tool had returned: {cause} {MAY_HAVE_RUN}"
        )
    if outcome is ToolOutcome.RETURNED:
        past = execution.cut_off
        return await finish(execution.state, f"[Cut off. {past}]" if past else "")
    if isinstance(execution.error, Later) and outcome is ToolOutcome.POSTPONED:
        return suspensions.sleep(attempt.call, time.time() + execution.error.after)
    if isinstance(execution.error, Later) and not tool.is_idempotent:
        error = f"{tool.name} raised Later, but is not marked idempotent, so it cannot run again."
        return await finish(ResultState.ERROR, f"{error} {MAY_HAVE_RUN}")
    if outcome is ToolOutcome.CANCELLED:
        return await finish(ResultState.INTERRUPTED, _interruption_notice(tool, execution))
    if outcome is ToolOutcome.TIMED_OUT:
        error = f"{tool.name} timed out after {tool.timeout:g} s"
    unsure = outcome is ToolOutcome.TIMED_OUT or isinstance(execution.error, OutcomeUnknown)
    if unsure and not tool.is_idempotent:
        return attempt.mark_outcome_unknown(tool, error, await attempt.truncate(execution.output))
    return await finish(ResultState.ERROR, error)


def _keep_late_result(attempt: CallAttempt, output: Output) -> None:
    log().warning("tool returned after its call was given up on", tool=attempt.call.name)
    text, session = clip(text_of(output), _LATE_RESULT_BYTES), attempt.reply.root_session
    write = attempt.rt.store.write(tool_calls.keep_late_result, session, attempt.call.id, text)
    _late_writes.add(task := asyncio.create_task(write))
    task.add_done_callback(_late_writes.discard)


def _interruption_notice(tool: Tool, execution: Execution) -> str:
    if execution.returned:
        return "The call was interrupted, but the tool had returned by the time it could stop."
    if not execution.stopped:
        return f"The call was interrupted, but the tool could not be stopped. {MAY_HAVE_RUN}"
    return "The call was interrupted." + ("" if tool.is_read_only else f" {MAY_HAVE_RUN}")
