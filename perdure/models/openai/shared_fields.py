"""What both of OpenAI's APIs report alike: usage, and citations."""

import math
from collections.abc import Mapping

from perdure.core.base_record import Json
from perdure.core.messages import Citation
from perdure.core.turns.chunks import Charge
from perdure.models.prices import Tariff, extract

_OTHER_CACHE_NAMES = ("num_cached_tokens", "cached_tokens", "prompt_cache_hit_tokens")
_TICKS_IN_A_DOLLAR = 1e10  # xAI's unit


def charges_of(tariff: Tariff, response: Json, api: str, tools: Mapping[str, int]) -> list[Charge]:
    """What a response of either of OpenAI's APIs cost, with the habits of compatible servers."""
    usage = response["usage"]
    counts = extract(usage, "openai", api)
    # Gemini and xAI bill thinking as output, and count it only in the total.
    in_total = int(usage.get("total_tokens") or 0) - counts["input_tokens"]
    counts["output_tokens"] = max(counts["output_tokens"], in_total)
    if not counts.get("cache_read_tokens"):
        counts["cache_read_tokens"] = max(usage.get(name) or 0 for name in _OTHER_CACHE_NAMES)
    return tariff.charges(
        counts,
        model=response.get("model"),
        tier={"service_tier": response.get("service_tier") or "default"},
        stated=_stated_cost(usage),
        tools=tools,
    )


def _stated_cost(usage: Json) -> float | None:
    match usage:
        # With the user's own key, OpenRouter's cost is only its fee, and the provider bills too.
        case {
            "is_byok": True,
            "cost": int() | float() as fee,
            "cost_details": {"upstream_inference_cost": int() | float() as upstream},
        }:
            cost = fee + upstream
        case {"cost": int() | float() as cost} | {"cost": {"total_cost": int() | float() as cost}}:
            pass
        case {"cost_in_usd_ticks": int() as ticks}:
            cost = ticks / _TICKS_IN_A_DOLLAR
        case _:
            return None
    return cost if 0 <= cost < math.inf else None


def citation_of(annotation: Json, offset: int = 0) -> Citation:
    """An annotation of either API, on a text that begins `offset` characters into its block."""
    fields = annotation.get(annotation.get("type") or "") or annotation
    start, end = (fields.get(n) or fields.get("index") or 0 for n in ("start_index", "end_index"))
    return Citation(
        title=fields.get("title") or fields.get("filename") or fields.get("file_id"),
        url=fields.get("url"),
        quote=fields.get("content") if isinstance(fields.get("content"), str) else None,
        start=start + offset if end else None,
        end=end + offset if end else None,
    )
