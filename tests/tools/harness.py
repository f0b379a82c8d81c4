"""Drives tools as the runtime does, without a runtime."""

import asyncio
from dataclasses import dataclass

import psutil

from perdure.core.messages import Output, join_output, text_of
from perdure.core.safety.permissions import PermissionContext, PermissionRule, decide
from perdure.tools.base import ToolContext
from perdure.tools.running import run_tool
from perdure.toolsets.workspace import workspace_tools

TOOLS = {tool.name: tool for tool in workspace_tools()}


@dataclass
class Outcome:
    output: Output
    state: str
    metadata: dict

    @property
    def text(self):
        return text_of(self.output)


async def call(tool, input, roots=()):
    tool.validate(input)
    ctx = ToolContext(working_directories=tuple(roots))
    chunks = [chunk async for chunk in run_tool(tool, ctx, input)]
    output = join_output(*(chunk.output for chunk in chunks))
    return Outcome(output, chunks[-1].state or "success", chunks[-1].metadata or {})


async def use(name, root, **input):
    return await call(TOOLS[name], input, [root])


async def verdict(tool, input, roots=(), mode="default", **contents):
    """The decision on a call, under rules given as `deny="secrets/**"`."""
    tool.validate(input)
    context = PermissionContext(mode, tuple(roots))
    rules = [
        PermissionRule(tool_name=tool.name, rule_content=content, behavior=behavior)
        for behavior, content in contents.items()
    ]
    matched = {rule.behavior for rule in rules if tool.match_rule(rule, input, context)}
    own = await tool.check_permissions(input, context)
    return decide(mode, matched, tool.check_read_only(input), own)


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.01)


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
