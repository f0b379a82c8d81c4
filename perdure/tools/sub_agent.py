"""The tool that hands a task to another agent."""

from typing import TYPE_CHECKING, Unpack

from perdure.core.errors import ConfigurationError
from perdure.tools.base import StepKind, Tool, Toolset, exactly
from perdure.tools.options import ToolOptions

if TYPE_CHECKING:
    from perdure.agent import Agent

_TASK = {"type": "string", "description": "The whole task. The agent sees nothing else."}


class AgentTool(Tool):
    """A call of this tool is served by a reply of `agent`, in a child workflow."""

    _step_kind = StepKind.SUB_AGENT

    def __init__(
        self,
        agent: "Agent",
        name: str | None,
        description: str | None,
        **options: Unpack[ToolOptions],
    ) -> None:
        own = {"permission", "concurrency_safe", "confirm_timeout", "answered_by"}
        own |= {"approvals", "remind_after", "escalate", "background"}
        if misplaced := options.keys() - own:
            raise ConfigurationError(
                f"as_tool() takes no {min(misplaced)}. Set it on the tools of {agent.name!r}."
            )
        is_safe = all(isinstance(one, Tool) and one.is_concurrency_safe for one in agent.all_tools)
        options.setdefault("concurrency_safe", is_safe)
        # Delegating changes nothing by itself: each call of the sub-agent is judged in turn.
        options["read_only"] = (
            options.get("permission", "ask" if options.get("approvals") else "allow") == "allow"
        )
        super().__init__(
            name or agent.name,
            description or f"Hand a task to the agent {agent.name}, and get its answer.",
            exactly({"task": _TASK}, "task"),
            **options,
        )
        self.agent = agent
        self._leads_to_effects = not has_fixed_tools(agent) or any(
            tool._may_have_effects for tool in agent.all_tools if isinstance(tool, Tool)
        )


def sub_agents_of(agent: "Agent") -> list["Agent"]:
    return [tool.agent for tool in agent.all_tools if isinstance(tool, AgentTool)]


def has_fixed_tools(agent: "Agent") -> bool:
    return not (agent.configure or any(isinstance(one, Toolset) for one in agent.all_tools))
