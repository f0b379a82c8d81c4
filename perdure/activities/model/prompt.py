"""Assembling a model request from the store."""

import json
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from hashlib import sha256
from typing import TypeVar

from perdure.agent import Agent
from perdure.contracts.internal import CompressRequest, ReasonRequest
from perdure.core.context.abridged_conversation import abridge
from perdure.core.context.context_window import DATA_BLOCK_TOKENS, count_blocks
from perdure.core.context.learned_model_profile import ModelProfile
from perdure.core.errors import ConfigurationError, ModelError, PerdureError
from perdure.core.ledger.bounds import Meter
from perdure.core.messages import Msg, TextBlock
from perdure.core.records.limits import Limits
from perdure.core.records.rate_limits import RateLimit
from perdure.core.records.reply_context import ReplyContext
from perdure.core.state import Reasoned
from perdure.models.adaptations import attachments_in
from perdure.models.base import Model, ModelRequest, ToolSchema
from perdure.models.refusal_recovery import Circumstances
from perdure.runtime.context_cache import CachedContext
from perdure.runtime.runtime import Runtime
from perdure.runtime.step import Step
from perdure.store.documents import EventBatch
from perdure.store.feeds.event_writer import EventBuffer
from perdure.store.replies import turns
from perdure.store.replies.turns import TurnInputs
from perdure.store.store import Store
from perdure.store.transaction import StoredReply, Transaction
from perdure.store.workers.attempts import StepId
from perdure.tools.base import Tool, Toolset

T = TypeVar("T")
R = TypeVar("R", ReasonRequest, CompressRequest)
# No model holds so little. A refusal of a shorter conversation had another cause.
_LEAST_ROOM = 500
# A summary would be about as long.
_LEAST_TO_COMPRESS = 100


@dataclass
class Prompt:
    """All that goes into the next model call of a reply."""

    agent: Agent
    model: Model
    """The agent's model or its fallback."""
    reply: StoredReply
    ctx: ReplyContext
    buffer: EventBuffer
    system: str
    summary: str | None
    context: CachedContext
    tools: dict[str, Tool]
    profiles: Mapping[str, ModelProfile]
    failed_reply: str | None
    is_last_attempt: bool
    limits: Limits
    has_affinity: bool
    budgets: Sequence[Meter]
    store: Store
    clock: Callable[[], float]
    permit: Callable[[RateLimit | None], AbstractAsyncContextManager[object]]

    @cached_property
    def base_tokens(self) -> float:
        """The tokens of the system prompt and the tools, which no compression lessens."""
        schemas = (json.dumps(vars(schema_of(tool))) for tool in self.tools.values())
        return sum(map(self.context.count, [self.system, *schemas]))

    @property
    def fixed_tokens(self) -> float:
        """The tokens of everything but the context."""
        return self.base_tokens + self.context.count(self.summary or "")

    @property
    def estimate(self) -> int:
        return round(self.fixed_tokens + self.context.tokens)

    @property
    def tokens(self) -> int:
        """The estimate, corrected by what the provider has reported."""
        return round(self.profile_of(self.model).corrected(self.estimate))

    @property
    def context_size(self) -> int:
        """The next step is the primary's again, so a fallback gets no more than that."""
        return min(self.agent.model.context_size, self.model.context_size)

    @property
    def trigger(self) -> float:
        """The tokens at which to compress."""
        ratio, limit = self.agent.trigger_ratio, self.profile_of(self.model).limit
        if limit is None or (room := limit - self.base_tokens) < _LEAST_ROOM:
            return ratio * self.context_size
        return min(ratio * self.context_size, self.base_tokens + ratio * room)

    @cached_property
    def attachments(self) -> int:
        return len(list(attachments_in([entry.block for _, entry in self.context.entries])))

    def circumstances(self) -> Circumstances:
        messages, count = self.context.messages, self.context.count
        latest = [b for m in messages[-1:] if m.role == "user" for b in m.content]
        earlier = self.estimate - self.base_tokens - count_blocks(latest, count)
        text = self.estimate - self.base_tokens - self.attachments * DATA_BLOCK_TOKENS
        is_compressed = bool(self.reply.progress.compressions)
        return Circumstances(
            is_stuck=self.failed_reply not in (None, self.reply.id),
            is_last_attempt=self.is_last_attempt,
            has_fallback=self.agent.fallback_model not in (None, self.model),
            is_grown=earlier >= _LEAST_TO_COMPRESS,
            may_make_room=text >= DATA_BLOCK_TOKENS and not is_compressed,
        )

    def profile_of(self, model: Model) -> ModelProfile:
        return self.profiles.get(profile_key(model)) or ModelProfile()

    def request(self) -> ModelRequest:
        messages = summary_message(self.summary) + self.context.messages
        if self.agent.middleware:  # which might change them in place
            messages = [message.but(content=list(message.content)) for message in messages]
        return ModelRequest(
            model=self.model,
            system_prompt=self.system,
            messages=messages,
            tools=[schema_of(tool) for tool in self.tools.values()],
            cache_key=sha256(self.reply.session.encode()).hexdigest()[:32],
            turn=self.reply.progress.earlier_turns + self.reply.progress.turns,
            limits=self.limits,
        )


def turn_step(rt: Runtime, request: ReasonRequest) -> Step:
    def begin(tx: Transaction, batch: EventBatch) -> Reasoned | TurnInputs:
        cached = rt.contexts.position_of(tx.reply(request.reply_id).session)
        attempt = None if isinstance(request, CompressRequest) else request.attempt
        return turns.begin(tx, batch, request.turn, cached, attempt)

    id = StepId.of_turn(request.reply_id, request.turn)
    return Step(id=id, what="The model call", begin=begin)


async def run_turn_step(
    rt: Runtime,
    request: R,
    work: Callable[[Runtime, R, EventBuffer], Awaitable[T]],
    step: Step | None = None,
) -> T:
    async def run() -> T:
        buffer = rt.steps.buffer()
        with buffer.keeping_what_is_spent():
            return await work(rt, request, buffer)

    return await rt.steps.run(step or turn_step(rt, request), run)


async def prepare(
    rt: Runtime, buffer: EventBuffer, request: ReasonRequest | CompressRequest
) -> Prompt | Reasoned:
    """Take a turn over and assemble its prompt, unless the store has its outcome already."""
    while True:
        inputs: Reasoned | TurnInputs = await rt.steps.inputs()
        if isinstance(inputs, Reasoned):
            return inputs
        reply, state = inputs.reply, inputs.state
        context = rt.contexts.take(reply.session)
        # The entries extend the copy that `begin` saw. If the cache has dropped that, read again.
        if inputs.cached == (context and context.position):
            break
    *_, agent = agents = await rt.agents_for(reply, inputs.details)
    if context is None or context.epoch != state.epoch:
        context = CachedContext(state.epoch, agent.model.count_tokens, inputs.call_ids)
    await context.catch_up(inputs.entries, agent.model.count_tokens)
    rt.contexts.put(reply.session, context)

    ctx = rt.steps.storing_once(rt.context(reply, inputs.details, buffer.emit))
    budgets = _budgets(reply, agents, ctx, inputs.budgets)
    with _toolsets_may_be_down():
        tools = await rt.tools(agent, ctx, has_offloads=state.has_offloads)
        added = [await one.instructions(ctx) for one in agent.tools if isinstance(one, Toolset)]
    system = "\n\n".join(filter(None, [agent.system_prompt, *added]))
    for layer in agent.middleware:
        system = await layer.on_system_prompt(ctx, system)
    if dropped := inputs.details.dropped_calls:
        # No compression shortens it, so it must leave room. The calls that it omits still ask.
        dropped = abridge(dropped, agent.model.context_size / 10, agent.model.count_tokens)
        system = f"{system}\n\n{dropped}".lstrip()
    return Prompt(
        agent=agent,
        model=(request.on_fallback and agent.fallback_model) or agent.model,
        reply=reply,
        ctx=ctx,
        buffer=buffer,
        system=system,
        summary=state.summary,
        context=context,
        tools=tools,
        profiles=state.models,
        failed_reply=state.failed_reply,
        is_last_attempt=request.is_last_attempt,
        limits=rt.limits,
        has_affinity=any(one.affinity for one in agents),
        budgets=budgets,
        store=rt.store,
        clock=rt.store.now,
        permit=rt.permit,
    )


def _budgets(
    reply: StoredReply, agents: Sequence[Agent], ctx: ReplyContext, earlier: Sequence[Meter]
) -> list[Meter]:
    """Those of a reply's agent and its ancestors', and of any that has handed one of them on."""
    meters = {meter.name: meter for meter in earlier if meter.name not in reply.agents}
    for name, agent in zip(reply.agents, agents, strict=True):
        if agent.budget:
            meters[name] = agent.budget.meter(name, replace(ctx, agent=name), reply.root_session)
    return list(meters.values())


@contextmanager
def _toolsets_may_be_down() -> Iterator[None]:
    try:
        yield
    except ConfigurationError:
        raise
    except PerdureError as error:  # a tool server that is down may come back, as a provider may
        raise ModelError(str(error), retryable=True) from None


def profile_key(model: Model) -> str:
    """With the size in it, so that setting `context_size` anew clears a limit that was learned."""
    return f"{type(model).__name__}:{model.name}:{model.context_size}"


def schema_of(tool: Tool) -> ToolSchema:
    return ToolSchema(tool.name, tool.description, tool.input_schema)


def summary_message(summary: str | None) -> list[Msg]:
    if summary is None:
        return []
    return [Msg(id="summary", content=[TextBlock(id="summary", text=summary)])]
