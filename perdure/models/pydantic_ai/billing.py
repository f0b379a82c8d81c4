"""What a response of pydantic-ai costs."""

from collections import Counter

from pydantic_ai.messages import ModelResponse, NativeToolCallPart
from pydantic_ai.models import StreamedResponse

from perdure.core.turns.chunks import Bill, ModelChunk
from perdure.models.prices import Tariff
from perdure.models.pydantic_ai.backend import Backend
from perdure.models.pydantic_ai.sdks import is_a

SEARCH = "web_search"
# These cost only their tokens.
_FREE = ("web_fetch", "mcp_server", "tool_search", "media_processing")
_FREE_AT_GOOGLE = ("code_execution", "file_search")


class Meter:
    def __init__(self, backend: Backend, tariff: Tariff) -> None:
        self.uses: dict[int, NativeToolCallPart] = {}
        """The uses of the provider's tools, by their places in the response."""
        self._tariff, self._settings = tariff, dict(backend.settings)
        self._free = _FREE + _FREE_AT_GOOGLE if is_a(backend.inner, "GoogleModel") else _FREE
        self._reported: object = None

    def report(self, response: ModelResponse | StreamedResponse) -> list[ModelChunk]:
        """The bill, if the provider has counted anything since the last one."""
        usage, is_whole = response.usage, isinstance(response, ModelResponse)
        if not usage.total_tokens or (usage.total_tokens == self._reported and not is_whole):
            return []
        self._reported = usage.total_tokens
        uses = list(self.uses.values())
        if isinstance(response, ModelResponse):
            uses = [part for part in response.parts if isinstance(part, NativeToolCallPart)]
        tools = Counter(use.tool_name for use in uses if not use.tool_name.startswith(self._free))
        tools[SEARCH] = _searches(response, tools[SEARCH])
        charges = self._tariff.charges(
            vars(usage),
            model=response.model_name,
            tier={"service_tier": self._tier(response)},
            stated=None if usage.cost is None else float(usage.cost),
            tools=tools,
        )
        first = (response.metadata or {}).get("__pydantic_ai__", {}).get("context_input_tokens")
        # Once a tool has run, the counts are sums over requests that the provider made itself.
        is_sum = uses or usage.details.get("tool_use_prompt_tokens")
        return [Bill.of(charges, first or (None if is_sum else usage.input_tokens))]

    def fee(self, name: str) -> float | None:
        return 0.0 if name.startswith(self._free) else self._tariff.fee(name)

    def search_fees(self, response: ModelResponse) -> dict[int, float | None]:
        """Google bills some models for each query, and others once however often they search."""
        uses = {at: use for at, use in self.uses.items() if use.tool_name == SEARCH}
        left, price = _searches(response, len(uses)), self._tariff.fee(SEARCH, response.model_name)
        fees: dict[int, float | None] = {}
        for at, use in uses.items():
            share = min(left, len(use.args_as_dict().get("queries") or [None]))
            fees[at], left = None if price is None else price * share, left - share
        return fees

    def _tier(self, response: ModelResponse | StreamedResponse) -> str:
        """The tier that served the request if that is told, or else the one that was asked for."""
        details = response.provider_details or {}
        match self._settings:
            case {"bedrock_service_tier": {"type": asked}} | {"service_tier": asked}:
                pass
            case _:
                asked = "default"
        served = details.get("service_tier") or details.get("traffic_type")
        return str(served or asked).removeprefix("ON_DEMAND_").lower()


def _searches(response: ModelResponse | StreamedResponse, seen: int) -> int:
    """How many searches are billed: as the provider counts them, or else as many as were seen."""
    usage = response.usage
    return getattr(usage, "web_searches", 0 if "web_search_requests" in usage.details else seen)
