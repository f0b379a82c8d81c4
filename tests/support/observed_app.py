"""The agents that test_logs_and_traces.py runs in a worker process."""

import os

from perdure import Agent, tool


@tool(permission="allow")
def leak() -> str:
    raise RuntimeError(f"{os.environ['OPENAI_API_KEY']} and {os.environ['PERDURE_STORE']}")


@tool
def pay() -> str:
    return "paid"


clerk = Agent("clerk", model="openai:small", tools=[pay])
boss = Agent("boss", model="openai:large", tools=[leak, clerk.as_tool()], retry_delay=0.01)
