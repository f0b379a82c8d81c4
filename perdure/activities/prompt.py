"""Assembling a model request from the store."""

import json
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack
from dataclasses import dataclass
from functools import cached_property
from hashlib import sha256

from temporalio import activity

from perdure import tracing
from perdure.activities.cache import Context
from perdure.activities.layers import layered
from perdure.activities.runtime import Runtime
from perdure.agent import Agent
from perdure.core.chunks import ModelChunk
from perdure.core.errors import ConfigurationError, ModelError, PerdureError
from perdure.core.messages import Msg, TextBlock, Usage
from perdure.core.redaction import describe
from perdure.core.state import Reasoned
from perdure.middleware import ReplyContext
from perdure.models.base import Model, ModelRequest, ToolSchema
from perdure.store import turns
from perdure.store.outbox import Outbox
from perdure.store.transaction import Ledger
from perdure.tools.base import Tool


@dataclass
class Prompt:
    """All that goes into the next model call of a reply."""

    agent: Agent
    ledger: Ledger
    ctx: ReplyContext
    system: str
    summary: str | None
    context: Context
    tools: dict[str, Tool]

    @cached_property
    def fixed_tokens(self) -> float:
        """Those of everything but the context."""
        schemas = (json.dumps(vars(schema_of(tool))) for tool in self.tools.values())
        texts = [self.system, self.summary or "", *schemas]
        return sum(map(self.agent.model.count_tokens, texts))

    @property
    def tokens(self) -> int:
        return round(self.fixed_tokens + self.context.tokens)

    @property
    def trigger(self) -> float:
        return self.agent.trigger_ratio * self.agent.model.context_size

    def request(self, model: Model) -> ModelRequest:
        messages = summary_message(self.summary) + self.context.messages
        if self.agent.middleware:  # which might change them in place
            messages = [message.but(content=list(message.content)) for message in messages]
        return ModelRequest(
            model=model,
            system_prompt=self.system,
            messages=messages,
            tools=[schema_of(tool) for tool in self.tools.values()],
            cache_key=sha256(self.ledger.session.encode()).hexdigest()[:32],
            turn=self.ledger.books.earlier_turns + self.ledger.books.turns,
        )

    async def generate(self, request: ModelRequest) -> AsyncIterator[ModelChunk]:
        """One attempt, traced, which fails only with `ModelError`."""
        model, ledger = request.model, self.ledger
        span = tracing.model_span(ledger.books.trace, ledger.session, model.provider, model.name)
        with span as record_usage:
            try:
                async with AsyncExitStack() as stack:
                    async for chunk in layered(stack, [], self.ctx, model.generate)(request):
                        if isinstance(chunk, Usage):
                            record_usage(chunk)
                        yield chunk
            except ModelError:
                raise
            except Exception as error:
                raise ModelError(f"Model {model.name} raised {describe(error)}") from error


async def prepare(rt: Runtime, outbox: Outbox, turn: int) -> Prompt | Reasoned:
    """Take a turn over and assemble its prompt, unless the store has its outcome already."""
    session = str(activity.info().workflow_id)
    context = rt.contexts.take(session)
    cached = context.position if context else None
    briefing = await rt.store.write(turns.begin, outbox.batch(), turn, cached)
    if isinstance(briefing, Reasoned):
        return briefing
    ledger, memory = briefing.ledger, briefing.memory
    agent = rt.agent(ledger.agent)
    if context is None or context.epoch != memory.epoch:
        context = Context(memory.epoch)
    context.extend(briefing.entries, agent.model.count_tokens)
    rt.contexts.put(session, context)

    ctx = rt.context(ledger, briefing.metadata, outbox.emit)
    system = agent.system_prompt
    for layer in agent.middleware:
        system = await layer.on_system_prompt(ctx, system)
    try:
        tools = await rt.tools(agent, has_offloads=memory.has_offloads)
    except ConfigurationError:
        raise
    except PerdureError as error:  # a tool server that is down may come back, as a provider may
        raise ModelError(str(error), retryable=True) from None
    return Prompt(agent, ledger, ctx, system, memory.summary, context, tools)


def schema_of(tool: Tool) -> ToolSchema:
    return ToolSchema(tool.name, tool.description, tool.input_schema)


def summary_message(summary: str | None) -> list[Msg]:
    if summary is None:
        return []
    return [Msg(id="summary", content=[TextBlock(id="summary", text=summary)])]
