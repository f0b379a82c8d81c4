"""The agents that test_across_a_kill.py runs in a worker process."""

import os
from pathlib import Path

from pydantic import BaseModel

from perdure import MCPServer, Usage, tool, workspace_tools
from perdure.testing import call
from tests.support.common import agent
from tests.toolsets.mcp_server import Rig

FOLDER = Path(os.environ["FOLDER"])


@tool
def pay(x: str = "") -> str:
    with (FOLDER / "paid").open("a") as ledger:
        ledger.write(f"{x}\n")
    return f"paid {x}"


def echo(request):
    return f"re {request.messages[-1].text}"


def report(request):
    return request.messages[-1].content[-1].text


class Receipt(BaseModel):
    cents: int


talker = agent(call("pay", x="talker"), echo, name="talker", tools=[pay])
hasty = agent(call("pay", x="hasty"), report, name="hasty", tools=[pay], confirm_timeout=4)
clerk = agent(call("pay", x="clerk"), report, name="clerk", tools=[pay])
boss = agent(call("clerk", task="Pay."), report, name="boss", tools=[clerk.as_tool()])
typed = agent(
    call("pay", x="typed"),
    call("final_answer", cents=5),
    name="typed",
    tools=[pay],
    output_type=Receipt,
)
thrifty = agent(
    [call("pay", x="thrifty"), Usage(input_tokens=9)], name="thrifty", tools=[pay], token_budget=9
)
coder = agent(
    [call("write", path="note", content="one\n"), call("shell", command="echo two >> note")],
    "Done.",
    name="coder",
    tools=workspace_tools(),
    mode="accept_edits",
    working_directories=[FOLDER],
)
remote = agent(
    lambda request: report(request) if request.turn else call(request.messages[0].text, text="x"),
    name="remote",
    tools=[MCPServer.stdio(*Rig(FOLDER / "mcp").command)],
)
