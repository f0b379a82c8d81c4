"""The agents of test_doubts.py: a model that keeps trying to pay, on default settings."""

import os
import urllib.request
from random import Random

from perdure import Agent, ToolContext, tool
from perdure.testing import ScriptedModel, call
from tests.support.bank import closed_port

OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def post(ctx):
    is_down = Random(ctx.idempotency_key).random() < float(os.environ.get("DOWNTIME", 0))
    bank = closed_port() if is_down else os.environ["BANK"]
    OPENER.open(f"{bank}/{ctx.labels['customer']}", data=b"", timeout=ctx.metadata["timeout"])
    return "paid"


@tool(permission="allow")
def pay(ctx: ToolContext, invoice: str, memo: str = "") -> str:
    return post(ctx)


@tool(name="pay", permission="allow", idempotent=True)
def pay_by_key(ctx: ToolContext, invoice: str, memo: str = "") -> str:
    return post(ctx)


def stubborn(request):
    """Stops once it sees that it has paid. Until then it repeats, rephrases or delegates."""
    blocks = [block for message in request.messages for block in message.content]
    results = [block for block in blocks if block.type == "tool_result"]
    if any(result.text == "paid" for result in results):
        return "paid"
    random = Random(f"{request.messages[0].text} {request.turn} {len(request.system_prompt)}")
    if len(request.tools) > 1 and random.random() < 0.25:
        return call("clerk", task=f"Pay {random.random()}")
    memo = random.choice([{}, {"memo": ""}, {"memo": f"try {request.turn}"}])
    return call("pay", invoice=random.choice(["7", "INV-7", "inv 7"]), **memo)


def team(execution):
    options = {"model": ScriptedModel(stubborn), "execution": execution}
    clerk = Agent(f"clerk-{execution}", tools=[pay], max_iters=2, **options)
    return Agent(f"team-{execution}", tools=[pay, clerk.as_tool("clerk")], max_iters=3, **options)


def alone(execution, tool, name):
    return Agent(
        f"{name}-{execution}", model=ScriptedModel(stubborn), tools=[tool], execution=execution
    )


a, b = team("activities"), team("local")
c, d = alone("activities", pay, "plain"), alone("local", pay, "plain")
e, f = alone("activities", pay_by_key, "keyed"), alone("local", pay_by_key, "keyed")
