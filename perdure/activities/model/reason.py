"""One attempt at a model turn."""

import asyncio
from dataclasses import replace
from functools import partial

from perdure.activities.activity_wrapper import failure_to_keep
from perdure.activities.model.model_calls import ModelCalls
from perdure.activities.model.prompt import Prompt, prepare, profile_key, run_turn_step
from perdure.activities.model.turn_stream import TurnStream
from perdure.activities.model.unreadable_attachments import unreadable_attachments
from perdure.contracts.internal import ReasonRequest
from perdure.core.calls import CallRecord
from perdure.core.context.learned_model_profile import Overflow
from perdure.core.errors import InputRefused, ModelError
from perdure.core.ledger.budgets import OverBudget
from perdure.core.messages import Msg, ProviderToolBlock, ToolCallBlock, Usage, answer_of, text_of
from perdure.core.records.limits import Limits
from perdure.core.state import Reasoned
from perdure.core.text import clip
from perdure.core.turns.model_turn import Turn
from perdure.core.turns.routed_calls import CALL_TOOL, is_routed
from perdure.models.base import Model
from perdure.models.refusal_recovery import calls_for_compression
from perdure.observability.log import log
from perdure.runtime.cancellation_guards import uninterrupted
from perdure.runtime.runtime import Runtime
from perdure.runtime.step import Step
from perdure.store.documents import FailedAhead
from perdure.store.feeds.event_writer import EventBuffer
from perdure.store.replies import turns
from perdure.store.replies.turns import FinishedTurn
from perdure.tools.base import StepKind, Tool
from perdure.tools.validation.time_limit import run_check

# The same request would most likely get the same silence.
_AFTER_AN_EMPTY_TURN = "Your last turn was empty. Give your answer, or call a tool."
_NOT_OFFERED = "That tool was not offered in this turn. Call one of those that you were given."
_NOT_FOUND = "That tool was not available when you called it. Call it again."


async def reason(rt: Runtime, request: ReasonRequest, step: Step | None = None) -> Reasoned:
    return await run_turn_step(rt, request, _reason, step)


async def _reason(rt: Runtime, request: ReasonRequest, buffer: EventBuffer) -> Reasoned:
    prompt = await prepare(rt, buffer, request)
    if isinstance(prompt, Reasoned):
        return prompt
    if prompt.tokens >= prompt.trigger and not request.compressed:
        return Reasoned(declined="context_full")

    calls, spent, interrupted = ModelCalls(prompt), Usage(), False
    unreadable = []
    stream = TurnStream(rt, prompt, calls, buffer, request.attempt)
    try:
        unreadable = await unreadable_attachments(prompt.model, prompt.context.messages)
        await stream.run(prompt.request())
        # An empty turn is abandoned, though it was paid for. What a provider has run must stay.
        if stream.turn.stop_reason == "empty" and not stream.turn.has(ProviderToolBlock):
            calls.recording.abandon("The turn was empty, so the model was asked again.")
            spent, again = stream.turn.usage, prompt.request()
            messages = [*again.messages, Msg(name="perdure", content=_AFTER_AN_EMPTY_TURN)]
            stream = TurnStream(rt, prompt, calls, buffer, request.attempt)
            await stream.run(replace(again, messages=messages))
        finished = await _finished(prompt, stream, rt.limits)
    except asyncio.CancelledError:
        if not (interrupted := await rt.is_stopping(request.reply_id)):
            calls.recording.abandon("It was cancelled, as when its worker stops.")
            raise
        finished = _interrupted(stream.turn)
    except OverBudget as refusal:
        calls.recording.abandon(str(refusal))
        await rt.store.write(turns.give_up, buffer.batch())
        return Reasoned(over_budget=str(refusal))
    except Exception as error:
        calls.recording.fail(error)
        overflow = _overflow(prompt, stream.model, error)
        failure = ModelError(str(error), overflow=True) if overflow else error
        kept = failure_to_keep(rt.steps.current(), failure, request.attempt)
        await rt.store.write(turns.fail, buffer.batch(), overflow, kept)
        if kept or overflow:
            raise (FailedAhead(kept) if kept else failure) from None
        raise

    turn = stream.turn
    if not interrupted:
        _learn_size(prompt, calls, turn.context_tokens)
    turn.usage += spent
    finished = replace(
        finished,
        usage=turn.usage,
        read=prompt.reply.progress.received,
        learned=calls.learned,
        request=calls.recording.kept(),
        follows_failure=prompt.failed_reply is not None,
        is_last=request.is_last_turn,
    )
    # The end of a turn bypasses the buffer, which may be written even if this commit never is.
    batch = buffer.batch()
    end = turn.end(interrupted=interrupted, charges=list(calls.charges.values()))
    batch = replace(batch, events=[*batch.events, *end, *unreadable])
    commit = rt.steps.write_last(turns.commit, batch, request.turn, finished)
    outcome = await uninterrupted(commit)
    calls.recording.mark_stored()
    log().info("model call finished", model=stream.model.name, **dict(turn.usage))
    tokens = (turn.usage.input_tokens, turn.usage.output_tokens)
    return outcome.but(text=clip(text_of(finished.blocks), 160), tokens=tokens)


def _overflow(prompt: Prompt, model: Model, error: Exception) -> Overflow | None:
    """Set if the workflow should compress, and then try again."""
    if not (isinstance(error, ModelError) and calls_for_compression(error, prompt.circumstances())):
        return None
    return Overflow(
        model=profile_key(model),
        tokens=prompt.tokens,
        is_stated=error.overflow,
        shows_a_limit=not prompt.attachments and (error.overflow or error.blames == "request"),
        message=str(error),
    )


def _learn_size(prompt: Prompt, calls: ModelCalls, reported: int | None) -> None:
    profile, progress = calls.profile_of(prompt.model), prompt.reply.progress
    if (overflow := progress.overflow) and overflow.model == profile_key(prompt.model):
        profile = profile.after_overflow(overflow)
    if reported is not None:
        profile = profile.after_report(prompt.estimate, reported)
    calls.learn(prompt.model, profile)


async def _finished(prompt: Prompt, stream: TurnStream, limits: Limits) -> FinishedTurn:
    turn = stream.turn
    blocks, stop_reason = turn.blocks(), turn.stop_reason
    made = [block for block in blocks if isinstance(block, ToolCallBlock)]
    tools, hidden = prompt.tools, prompt.agent._hidden
    if hidden and (unlisted := {block.name for block in made} - tools.keys()):
        tools = tools | await hidden._find(prompt.ctx, unlisted)
    calls = [
        CallRecord(
            id=block.id,
            name=block.name,
            input=block.input,
            concurrent=tool.is_concurrency_safe if (tool := tools.get(block.name)) else True,
            flaw=_why_unoffered(prompt, stream, block, tool) or turn.flaw(block.id),
            is_pinned=prompt.has_affinity and tool is not None and _needs_host(tool),
            may_have_effect=tool is not None and tool._may_have_effects,
        )
        for block in made
    ]
    finished = FinishedTurn(
        blocks=blocks, calls=calls, usage=turn.usage, answered=False, stop_reason=stop_reason
    )
    if calls:
        return finished
    text = answer_of(blocks)
    if (output_tool := prompt.agent.output_tool) is None:
        return replace(finished, answered=True, text=text)
    # Asked a third time, the model would do the same until `max_iters`.
    if stop_reason and stop_reason in ("empty", prompt.reply.progress.stop_reason):
        return replace(finished, answered=True, text=text)
    try:  # some models write the JSON out in place of calling the tool
        if stop_reason:  # what is left of 125 is still a number
            raise InputRefused(f"It is not whole ({stop_reason}).")
        read = partial(output_tool.read_text, text, limits)
        output = await run_check(read, limits, size=len(text))
    except InputRefused as error:
        advice = f"That is not a valid answer. {error}\nCall {output_tool.name} with your answer."
        return replace(finished, feedback=[Msg(name="perdure", content=advice)])
    return replace(finished, answered=True, text=text, output=output)


def _why_unoffered(
    prompt: Prompt, stream: TurnStream, call: ToolCallBlock, tool: Tool | None
) -> str | None:
    """A hidden tool is on offer whenever `call_tool` is, also to a model that calls it directly."""
    is_hidden = prompt.agent._hidden is not None and call.name not in prompt.tools
    if not (is_hidden or is_routed(call)):
        return _NOT_OFFERED if call.name in stream.not_offered else None
    if not stream.withheld.isdisjoint((CALL_TOOL, call.name)):
        return _NOT_OFFERED
    # Should the tool turn up later, this call would run without its pinning and its concurrency.
    return None if tool else _NOT_FOUND


def _needs_host(tool: Tool) -> bool:
    return tool._step_kind is StepKind.RUN and not tool.is_storage_only


def _interrupted(turn: Turn) -> FinishedTurn:
    blocks = turn.blocks()
    calls = [
        CallRecord(id=block.id, name=block.name, input=block.input, flaw="Its turn was cut short.")
        for block in blocks
        if isinstance(block, ToolCallBlock)
    ]
    return FinishedTurn(blocks=blocks, calls=calls, usage=turn.usage, answered=False)
