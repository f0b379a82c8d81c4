"""The agents that test_long_work.py runs in worker processes."""

import asyncio
import os
import time
from pathlib import Path

from perdure import Later, RateLimit, Skills, ToolContext, ask_user_tool, sleep_tool, tool
from perdure.testing import ScriptedModel, call
from tests.support.common import agent

FOLDER = Path(os.environ["FOLDER"])


def note(name, text):
    with (FOLDER / name).open("a") as ledger:
        ledger.write(f"{text}\n")


def asked(request):
    return request.messages[0].text


def report(request):
    return request.messages[-1].content[-1].text


@tool(permission="allow")
def pay(x: str) -> str:
    note("paid", x)
    return f"paid {x}"


@tool(read_only=True)
def export() -> str:
    note("polled", time.time())
    if not (FOLDER / "go").exists():
        raise Later(0.2)
    return "exported"


@tool(read_only=True)
def where() -> str:
    return os.environ.get("HOST_NAME", "")


async def held(text):
    while not (FOLDER / "go").exists():
        await asyncio.sleep(0.02)
    return text


@tool(read_only=True, rate_limit=RateLimit(concurrent=1))
async def scarce(ctx: ToolContext) -> str:
    note("entered", os.getpid())
    return await held("done")


def pays(request):
    return call("pay", x=asked(request))


sleeper = agent(call("sleep", seconds=3), pays, report, name="sleeper", tools=[sleep_tool(), pay])
poller = agent(call("export"), report, name="poller", tools=[export])
asker = agent(call("ask_user", question="Which?"), report, name="asker", tools=[ask_user_tool()])
closer = agent(None, lambda r: held(pays(r)), report, name="closer", tools=[pay])
opener = agent(call("transfer_to_closer"), name="opener", handoffs=[closer])
student = agent(
    lambda _: held(call("load_skill", name="kind")),
    report,
    name="student",
    tools=[Skills(FOLDER / "skills")],
)
payer = agent(pays, lambda request: held(report(request)), name="payer", tools=[pay])
echo = agent(name="echo", model=ScriptedModel(lambda request: f"re {asked(request)}"))
limited = agent(call("scarce"), report, name="limited", tools=[scarce])
coder = agent(
    lambda request: report(request) if request.turn % 2 else call("where"),
    name="coder",
    tools=[where],
    affinity="session",
)
