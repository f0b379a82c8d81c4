"""How many tokens a model holds, according to the data that comes with `genai-prices`."""

from contextlib import suppress


def known_window(name: str, base_url: str | None) -> int | None:
    """The window at the provider with that address, or else at the model's maker."""
    import genai_prices  # slow to import, and only a worker needs it

    for url in dict.fromkeys([base_url, None]):
        with suppress(LookupError):
            found = genai_prices.calc_price(genai_prices.Usage(), name, provider_api_url=url)
            return found.model.context_window
    return None
