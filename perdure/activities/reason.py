"""One attempt at a model turn."""

import asyncio
from contextlib import AsyncExitStack
from dataclasses import replace

from perdure.activities.layers import layered
from perdure.activities.prompt import Prompt, prepare
from perdure.activities.runtime import Runtime, uninterrupted
from perdure.contracts import ReasonRequest
from perdure.core.calls import CallRecord
from perdure.core.chunks import CallChunk, TextChunk, ThinkingChunk
from perdure.core.errors import InputRefused, LimitExceeded, ModelError
from perdure.core.events import ModelCallStart
from perdure.core.messages import Msg, ToolCallBlock, text_of
from perdure.core.state import Reasoned
from perdure.core.text import clip
from perdure.core.turn import Turn, is_usable_id
from perdure.log import log
from perdure.models.base import Model
from perdure.store import turns
from perdure.store.outbox import LINGER, Outbox, write_batch
from perdure.store.turns import FinishedTurn


async def reason(rt: Runtime, request: ReasonRequest) -> Reasoned:
    outbox = rt.outbox(request.reply_id, turns.TURN)
    prompt = await prepare(rt, outbox, request.turn)
    if isinstance(prompt, Reasoned):
        return prompt
    if prompt.tokens >= prompt.trigger and not request.compressed:
        return Reasoned(declined="context_full")

    agent, turn, interrupted = prompt.agent, Turn(rt.limits), False
    model = (request.on_fallback and agent.fallback_model) or agent.model
    outbox.emit([ModelCallStart(model_name=model.name, attempt=request.attempt)], within=5 * LINGER)
    try:
        await _stream(rt, prompt, model, turn, outbox)
    except asyncio.CancelledError:
        if not (interrupted := await rt.is_stopping(request.reply_id)):
            raise
    except Exception:
        await rt.store.write(write_batch, outbox.batch())
        raise

    outbox.emit(turn.end(interrupted=interrupted))
    finished = _interrupted(turn) if interrupted else _finished(rt, prompt, turn)
    commit = rt.store.write(turns.commit, outbox.batch(), request.turn, finished)
    outcome = await uninterrupted(commit)
    log().info("model call finished", model=model.name, **dict(turn.usage))
    tokens = (turn.usage.input_tokens, turn.usage.output_tokens)
    return outcome.but(text=clip(text_of(finished.blocks), 160), tokens=tokens)


async def _stream(rt: Runtime, prompt: Prompt, model: Model, turn: Turn, outbox: Outbox) -> None:
    hooks = [layer.on_model_call for layer in prompt.agent.middleware]
    is_first_token = True
    async with AsyncExitStack() as stack:
        generate = layered(stack, hooks, prompt.ctx, prompt.generate)
        async for chunk in generate(prompt.request(model)):
            if isinstance(chunk, CallChunk) and turn.starts_call(chunk):
                chunk = await _with_unused_id(rt, prompt, chunk)
            try:
                events = turn.add(chunk)
            except LimitExceeded as error:
                raise ModelError(str(error)) from None
            is_token = bool(events) and isinstance(chunk, TextChunk | ThinkingChunk)
            outbox.emit(events, within=0 if is_token and is_first_token else LINGER)
            is_first_token &= not is_token
            await outbox.make_room()


async def _with_unused_id(rt: Runtime, prompt: Prompt, chunk: CallChunk) -> CallChunk:
    # Sub-agents stream side by side, so only fresh ids are sure to be unique in the whole tree.
    ledger = prompt.ledger
    if ledger.books.ancestors or not is_usable_id(chunk.id):
        return replace(chunk, id="")
    is_taken = await rt.store.read(turns.is_call_id_taken, ledger.session, chunk.id)
    return replace(chunk, id="") if is_taken else chunk


def _finished(rt: Runtime, prompt: Prompt, turn: Turn) -> FinishedTurn:
    blocks = turn.blocks()
    calls = [
        CallRecord(
            id=block.id,
            name=block.name,
            input=block.input,
            concurrent=tool.is_concurrency_safe if (tool := prompt.tools.get(block.name)) else True,
            flaw=turn.flaw(block.id),
        )
        for block in blocks
        if isinstance(block, ToolCallBlock)
    ]
    finished = FinishedTurn(blocks=blocks, calls=calls, usage=turn.usage, answered=False)
    if calls:
        return finished
    text = text_of(blocks)
    if (output_tool := prompt.agent.output_tool) is None:
        return replace(finished, answered=True, text=text)
    try:  # some models write the JSON out in place of calling the tool
        output = output_tool.read_text(text, rt.limits)
    except InputRefused as error:
        advice = f"That is not a valid answer. {error}\nCall {output_tool.name} with your answer."
        return replace(finished, feedback=[Msg(name="perdure", content=advice)])
    return replace(finished, answered=True, text=text, output=output)


def _interrupted(turn: Turn) -> FinishedTurn:
    blocks = turn.blocks()
    calls = [
        CallRecord(id=block.id, name=block.name, input=block.input, flaw="Its turn was cut short.")
        for block in blocks
        if isinstance(block, ToolCallBlock)
    ]
    return FinishedTurn(blocks=blocks, calls=calls, usage=turn.usage, answered=False)
