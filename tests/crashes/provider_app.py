"""An agent for each of the three APIs. Each falls back on the next."""

from perdure import Agent, tool


@tool
def add(a: int) -> int:
    return a + 1


def agent(api, fallback):
    return Agent(api, model=f"{api}:fake", fallback_model=f"{fallback}:other", tools=[add])


chat = agent("openai", "openai-responses")
responses = agent("openai-responses", "anthropic")
messages = agent("anthropic", "openai")
