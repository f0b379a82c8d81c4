"""Gathering what the permission table needs to know about a call."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass

from perdure.agent import Agent
from perdure.core.base_record import Json
from perdure.core.permissions import (
    Behavior,
    PermissionContext,
    PermissionRule,
    decide,
    strictest,
)
from perdure.tools.base import Tool


@dataclass(frozen=True)
class PermissionCheck:
    agent: Agent
    ancestors: Sequence[Agent]
    remembered: Sequence[PermissionRule]
    tool: Tool
    input: Json

    async def decide(self) -> tuple[Behavior, str]:
        """The decision, and any reason that the tool gave.

        A sub-agent's call is judged under each ancestor's mode as well, and the strictest wins.
        """
        read_only = self.tool.check_read_only(self.input)
        reasons: dict[Behavior, str] = {}
        for judge in (self.agent, *self.ancestors):
            own = await self.tool.check_permissions(self.input, self._context(judge))
            behavior = decide(judge.mode, await self._matched(judge), read_only, own)
            reasons.setdefault(behavior, own.message if own.behavior == behavior else "")
        behavior = strictest(reasons)
        return behavior, reasons[behavior]

    async def meets_deny_rule(self) -> bool:
        matched = [await self._matched(judge) for judge in (self.agent, *self.ancestors)]
        return any("deny" in behaviors for behaviors in matched)

    def suggested_rules(self) -> list[PermissionRule]:
        return self.tool.suggested_rules(self.input, self._context(self.agent))

    def _context(self, judge: Agent) -> PermissionContext:
        return PermissionContext(judge.mode, self.agent.working_directories)

    async def _matched(self, judge: Agent) -> set[Behavior]:
        """The behaviours of the rules that cover the call."""
        matched: set[Behavior] = set()
        for owner in {judge, self.agent}:
            # A rule's relative paths start from the directories of the agent that has the rule.
            directories = owner.working_directories or self.agent.working_directories
            context = PermissionContext(judge.mode, directories)
            for rule in (*owner.rules, *self.remembered):
                if rule.tool_name == self.tool.name and await self._covers(rule, context):
                    matched.add(rule.behavior)
        return matched

    async def _covers(self, rule: PermissionRule, context: PermissionContext) -> bool:
        # On a thread, since judging a path may mean looking at the disk.
        return not rule.rule_content or await asyncio.to_thread(
            self.tool.match_rule, rule, self.input, context
        )
