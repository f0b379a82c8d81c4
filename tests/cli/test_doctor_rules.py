"""`doctor` looks for rules that name no tool, where `Agent` could not."""

from pathlib import Path

from perdure import MCPServer, Toolset
from perdure.agent import by_name
from perdure.cli.commands.doctor_rules import check_rules
from tests.support.common import agent, recorder

APP = """
import sys
from perdure import Agent, MCPServer
from perdure.testing import ScriptedModel
bank = MCPServer.stdio(sys.executable, "bank.py")
rules = [{"tool_name": name, "behavior": "deny"} for name in ("wire", "wier")]
clerk = Agent("clerk", model=ScriptedModel(), tools=[bank], rules=rules)
"""
BANK = """
from mcp.server.mcpserver import MCPServer
server = MCPServer("bank")
@server.tool()
def wire() -> str:
    return "wired"
server.run()
"""


class Bank(Toolset):
    async def tools(self):
        return [recorder("wire")]


def rules(*names, behavior="deny"):
    return [{"tool_name": name, "behavior": behavior} for name in names]


async def findings(*agents):
    return [(one.status, one.detail) for one in await check_rules(by_name(agents))]


async def test_a_misspelt_tool_of_an_mcp_server_is_a_problem(perdure):
    Path("clerk.py").write_text(APP)
    Path("bank.py").write_text(BANK)
    checks = (await perdure("doctor", "clerk.py", "--json", code=1)).json["checks"]
    [found] = [check for check in checks if check["check"] == "rules"]
    assert found["status"] == "problem"
    assert "for 'wier' matches none of its tools (wire)" in found["detail"]


async def test_rules_may_name_the_late_tools_of_a_sub_agent():
    teller = agent(name="teller", tools=[Bank()])
    lead = agent(tools=[teller.as_tool()], rules=rules("wi*"))
    assert await findings(lead) == [("ok", "each rule of helper names a tool")]
    [(status, detail)] = await findings(lead.replace(rules=rules("wier", behavior="allow")))
    assert status == "note" and "(teller, wire)" in detail


async def test_the_tools_and_rules_that_configure_gives_are_checked():
    async def configure(base, ctx):
        return base.replace(tools=[Bank()], rules=rules("wire", "wier"))

    [(status, detail)] = await findings(agent(configure=configure))
    assert status == "note" and "'wier'" in detail


async def test_what_cannot_be_listed_is_said(tmp_path):
    needy = agent(rules=rules("wire"), configure=lambda base, ctx: ctx.labels["tenant"])
    down = agent(name="down", rules=rules("wire"), tools=[MCPServer.stdio(tmp_path / "absent")])
    [first, second] = await findings(needy, down)
    assert first[0] == second[0] == "note"
    assert "KeyError" in first[1] and "cannot be reached" in second[1]
