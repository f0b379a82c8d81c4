"""Replacing the older part of the context with a summary."""

from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from functools import partial

from perdure.activities.prompt import Prompt, prepare, schema_of, summary_message
from perdure.activities.runtime import Runtime
from perdure.contracts import CompressRequest
from perdure.core.arguments import parse_arguments
from perdure.core.context import count_blocks, find_cut
from perdure.core.errors import ConfigurationError, InputRefused, ModelError
from perdure.core.events import ContextCompressed
from perdure.core.limits import Limits
from perdure.core.messages import Msg, ToolCallBlock, Usage, text_of
from perdure.core.state import Reasoned
from perdure.core.turn import Turn
from perdure.middleware import CompressionRequest
from perdure.store import turns
from perdure.store.queries import group
from perdure.store.records import Entry


async def compress(rt: Runtime, request: CompressRequest) -> None:
    outbox = rt.outbox(request.reply_id, turns.TURN)
    prompt = await prepare(rt, outbox, request.turn)
    if isinstance(prompt, Reasoned) or request.cause in prompt.ledger.books.compressions:
        return
    agent, entries = prompt.agent, prompt.context.entries
    if not entries:
        raise _too_small(prompt, prompt.tokens)
    blocks, count = [entry.block for _, entry in entries], agent.model.count_tokens
    reserve = agent.reserve_ratio * agent.model.context_size
    cut = find_cut(blocks, prompt.fixed_tokens, reserve, count)
    dropped = group((entry for _, entry in entries[:cut]), [])

    summariser = _Summariser(prompt, rt.limits)
    handler: Callable[[CompressionRequest], Awaitable[str]] = summariser.summarise
    for layer in reversed(agent.middleware):
        handler = partial(_through, layer.on_compress_context, prompt.ctx, handler)
    summary = await handler(CompressionRequest(prompt.summary, dropped))
    if offloader := rt.offloader(agent):
        reference = await offloader.offload_context(prompt.ctx, dropped)
        summary += f"\n\nThe conversation that this replaces is offloaded as {reference}"

    after = round(replace(prompt, summary=summary).fixed_tokens + count_blocks(blocks[cut:], count))
    if cut == len(blocks) and after >= prompt.trigger:
        raise _too_small(prompt, after)
    event = ContextCompressed(tokens_before=prompt.tokens, tokens_after=after)
    last_dropped, usage = entries[cut - 1][0], summariser.usage
    await rt.store.write(
        turns.commit_compression, outbox.batch(), request.cause, summary, last_dropped, usage, event
    )


class _Summariser:
    def __init__(self, prompt: Prompt, limits: Limits) -> None:
        self.usage = Usage()
        self._prompt = prompt
        self._limits = limits

    async def summarise(self, request: CompressionRequest) -> str:
        agent = self._prompt.agent
        try:
            return await self._ask(request.summary, request.messages)
        except ModelError as error:
            count = agent.model.count_tokens
            fixed = self._prompt.fixed_tokens + count(agent.compression_prompt)
            entries = [
                Entry(head=message, block=block, opens=position == 0)
                for message in request.messages
                for position, block in enumerate(message.content)
            ]
            blocks = [entry.block for entry in entries]
            tokens = fixed + count_blocks(blocks, count)
            if tokens > agent.model.context_size:
                target = self._prompt.trigger - 1
            elif error.overflow:  # the estimate is too low, by an unknown amount
                target = tokens / 2
            else:
                raise
        kept = entries[find_cut(blocks, fixed, target, count) :]
        return await self._ask(request.summary, group(kept, []))

    async def _ask(self, summary: str | None, messages: Sequence[Msg]) -> str:
        agent, turn = self._prompt.agent, Turn(self._limits)
        request = replace(
            self._prompt.request(agent.model),
            messages=[*summary_message(summary), *messages, Msg(content=agent.compression_prompt)],
            tools=[schema_of(agent.summary_tool)],
            tool_choice=agent.summary_tool.name,
            is_summary=True,
        )
        async for chunk in self._prompt.generate(request):
            turn.add(chunk)
        self.usage += turn.usage
        blocks = turn.blocks()
        answer = next((b.input for b in blocks if isinstance(b, ToolCallBlock)), text_of(blocks))
        try:
            agent.summary_tool.validate(fields := parse_arguments(answer, self._limits))
        except InputRefused as error:
            raise ModelError(f"The model's summary is unusable. {error}", retryable=True) from None
        return agent.summary_template.format_map(defaultdict(str, fields))


def _through(
    hook: Callable[..., Awaitable[str]], ctx: object, next: object, request: CompressionRequest
) -> Awaitable[str]:
    return hook(ctx, request, next)


def _too_small(prompt: Prompt, tokens: int) -> ConfigurationError:
    return ConfigurationError(
        f"With an empty context, the system prompt, summary and tools of {prompt.agent.name!r} "
        f"still take {tokens} tokens, and compression starts at {prompt.trigger:.0f}. "
        "Shorten them, or raise the model's context_size."
    )
