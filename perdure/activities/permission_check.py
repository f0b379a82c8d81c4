"""Gathering what the permission table needs to know about a call."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass

from perdure.agent import Agent
from perdure.core.base_record import Json
from perdure.core.effects import REPEAT_REASON
from perdure.core.permissions import (
    APPROVER,
    Behavior,
    PermissionContext,
    PermissionDecision,
    PermissionRule,
    decide,
    reason_for,
    strictest,
)
from perdure.core.reply_context import ReplyContext
from perdure.store.documents import SessionState
from perdure.tools.base import Tool


@dataclass(frozen=True)
class Verdict:
    behavior: Behavior
    reason: str
    answered_by: str


@dataclass(frozen=True)
class PermissionCheck:
    agents: Sequence[Agent]
    """Those of the reply's ancestors, and last its own."""
    ctx: ReplyContext
    state: SessionState
    tool: Tool
    input: Json
    is_repeat: bool = False
    """Whether the call has an effect, and one like it was dropped after it had run."""

    async def decide(self) -> Verdict:
        """A sub-agent's call is judged under each ancestor's mode too, and the strictest wins."""
        read_only = self.tool.check_read_only(self.input)
        verdicts: dict[Behavior, Verdict] = {}
        for judge in reversed(self.agents):
            own = await self.tool.check_permissions(self.input, self._context(judge))
            role = self._role(own)
            rules = await self._matching(judge, role)
            matched = {rule.behavior for rule in rules}
            behavior = decide(judge.mode, matched, read_only, own)
            reason = reason_for(behavior, rules, own)
            # An ask rule outranks the tool's own denial. This one must only ever add a check, or
            # Regenerate would let someone approve what the tool forbids.
            if self.is_repeat and behavior != "deny":
                behavior, reason = decide(judge.mode, {"ask"}, read_only, own), REPEAT_REASON
            verdicts.setdefault(behavior, Verdict(behavior, reason, role))
        return verdicts[strictest(verdicts)]

    async def meets_deny_rule(self) -> bool:
        matching = [rule for judge in self.agents for rule in await self._matching(judge, None)]
        return any(rule.behavior == "deny" for rule in matching)

    def suggested_rules(self) -> list[PermissionRule]:
        return self.tool.suggested_rules(self.input, self._context(self.agents[-1]))

    def _role(self, own: PermissionDecision) -> str:
        return own.answered_by or default_role(self.agents[-1], self.tool)

    def _context(self, judge: Agent, holder: Agent | None = None) -> PermissionContext:
        # A rule's relative paths start from the directories of the agent that has the rule.
        directories = (holder and holder.working_directories) or self.agents[-1].working_directories
        ctx = self.ctx
        return PermissionContext(judge.mode, directories, ctx.owner, ctx.labels, ctx.metadata)

    async def _matching(self, judge: Agent, role: str | None) -> list[PermissionRule]:
        """The rules that cover the call, which would otherwise ask for `role`."""
        limited = (
            one.rule
            for one in self.state.limited_rules
            if one.rule.behavior != "allow" or role in one.roles
        )
        remembered = [*self.state.rules, *limited]
        return [
            rule
            for holder in dict.fromkeys([self.agents[-1], judge])
            for rule in (*holder.rules, *remembered)
            if rule.tool_name == self.tool.name
            and await self._covers(rule, self._context(judge, holder))
        ]

    async def _covers(self, rule: PermissionRule, context: PermissionContext) -> bool:
        # On a thread, since judging a path may mean looking at the disk.
        return not rule.rule_content or await asyncio.to_thread(
            self.tool.match_rule, rule, self.input, context
        )


def default_role(agent: Agent, tool: Tool) -> str:
    return tool.answered_by or agent.answered_by or APPROVER
