"""What `doctor` asks of each model: its price and, with `--models`, one small call."""

import asyncio
from collections.abc import Iterable, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field

from perdure.agent import Agent
from perdure.cli.commands.doctor_findings import Finding
from perdure.core.errors import ModelError, PerdureError
from perdure.core.messages import Msg, TextBlock, Usage
from perdure.core.turns.chunks import CallChunk
from perdure.models.base import Model, ModelRequest, ToolSchema
from perdure.models.model_strings import string_of
from perdure.observability.redaction import describe, redact

CALL_SECONDS = 30
_PROMPT = "Call the echo tool with the word 'hello'."
_NO_PRICE = (
    "has no price, so its calls show as unpriced. Give the model "
    "prices=Prices(input=..., output=...), in USD for a million tokens. A server on this host or "
    'a private network gets no hosted price by default. If it is a proxy, give prices="openai", '
    "or the id that genai-prices has for the provider behind it."
)
_TOOL = ToolSchema(
    "echo",
    "Repeat a word.",
    {"type": "object", "properties": {"word": {"type": "string"}}, "required": ["word"]},
)


@dataclass
class ModelUse:
    model: Model
    users: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        return f"{string_of(self.model) or self.model.name} ({', '.join(self.users)})"


def distinct_models(agents: Iterable[Agent]) -> list[ModelUse]:
    """Equal strings are one model. Two objects are two, since their servers or keys may differ."""
    uses: dict[str | int, ModelUse] = {}
    for agent in agents:
        roles = (agent.model, agent.name), (agent.fallback_model, f"fallback of {agent.name}")
        for model, user in roles:
            if model is not None:
                uses.setdefault(string_of(model) or id(model), ModelUse(model)).users.append(user)
    return list(uses.values())


def check_prices(uses: Sequence[ModelUse]) -> list[Finding]:
    """A note for each model whose calls every sum would leave out."""
    return [Finding("prices", "note", f"{use} {why}") for use in uses if (why := _no_price(use))]


def _no_price(use: ModelUse) -> str | None:
    try:
        cost = use.model.cost_of(Usage(input_tokens=1, output_tokens=1))
    except Exception as error:  # a model of the app's own may raise anything
        return f"cannot be priced: {_explain(error)}"
    return _NO_PRICE if cost is None else None


async def call_models(uses: Sequence[ModelUse]) -> list[Finding]:
    return await asyncio.gather(*map(_check, uses))


async def _check(use: ModelUse) -> Finding:
    try:
        use.model.check()
        async with aclosing(use.model), asyncio.timeout(CALL_SECONDS):
            has_called = await _calls_tool(use.model)
    except Exception as error:  # a model of the app's own may raise anything
        return Finding("model", "problem", f"{use}: {_explain(error)}")
    if has_called:
        return Finding("model", "ok", f"{use} answered, and called a tool")
    remedy = "If it ignores yours too, check that the model and its server support tools."
    return Finding("model", "note", f"{use} answered, but did not call the tool. {remedy}")


async def _calls_tool(model: Model) -> bool:
    # The call is not forced: replies do not force theirs, and some models refuse to be forced.
    message = Msg(content=[TextBlock(text=_PROMPT)])
    request = ModelRequest(model=model, system_prompt="", messages=[message], tools=[_TOOL])
    chunks = [chunk async for chunk in model.generate(request)]
    return any(isinstance(chunk, CallChunk) for chunk in chunks)


def _explain(error: Exception) -> str:
    match error:
        case TimeoutError():
            return (
                f"No whole answer came within {CALL_SECONDS} s. "
                "Check the base URL, and try again if the server was loading the model."
            )
        case ModelError(retryable=True):
            return f"{redact(str(error))} This may pass, so try again later."
        case PerdureError():
            return redact(str(error))
        case _:
            return f"{describe(error).rstrip('.')}. Check the model's own code."
