"""What a model costs and holds, according to the data that comes with `genai-prices`."""

import math
import sys
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING

from perdure.core.errors import ConfigurationError
from perdure.core.messages import Usage

if TYPE_CHECKING:
    from genai_prices.types import PriceCalculation


@dataclass(frozen=True, kw_only=True)
class Prices:
    """In USD for a million tokens. Cached tokens cost as much as other input unless stated."""

    input: float
    output: float
    cache_read: float | None = None
    cache_write: float | None = None

    def __post_init__(self) -> None:
        for name, price in vars(self).items():
            is_price = isinstance(price, int | float) and 0 <= price < math.inf
            if not (is_price or (price is None and name.startswith("cache"))):
                raise ConfigurationError(
                    f"The price {name} is {price!r}. Give a number, 0 or more."
                )

    def cost_of(self, usage: Usage) -> float:
        """What these tokens cost in USD."""
        uncached = max(usage.input_tokens - usage.cached_tokens - usage.cache_write_tokens, 0)
        read = self.input if self.cache_read is None else self.cache_read
        write = self.input if self.cache_write is None else self.cache_write
        cached = usage.cached_tokens * read + usage.cache_write_tokens * write
        return (uncached * self.input + cached + usage.output_tokens * self.output) / 1e6


def has_loaded_prices() -> bool:
    """The first look-up takes a third of a second."""
    return "genai_prices" in sys.modules


def known_window(name: str, base_url: str | None) -> int | None:
    found = _look_up(name, base_url, Usage())
    return found.model.context_window if found else None


def known_cost(name: str, base_url: str | None, usage: Usage) -> float | None:
    found = _look_up(name, base_url, usage)
    return float(found.total_price) if found else None


def _look_up(name: str, base_url: str | None, usage: Usage) -> "PriceCalculation | None":
    """The price at the provider with that address, or else at the model's maker."""
    import genai_prices  # slow to import, and only a worker needs it

    for url in dict.fromkeys([base_url, None]):
        with suppress(LookupError, ValueError):  # a ValueError is for impossible counts
            tokens = genai_prices.Usage(
                input_tokens=usage.input_tokens,
                output_tokens=usage.output_tokens,
                cache_read_tokens=usage.cached_tokens,
                cache_write_tokens=usage.cache_write_tokens,
            )
            return genai_prices.calc_price(tokens, name, provider_api_url=url)
    return None
