"""An agent: a model, tools, and the settings of their loop."""

from collections.abc import Awaitable, Callable, Collection, Iterable, Sequence
from datetime import timedelta
from os import PathLike
from pathlib import Path
from types import MethodType
from typing import Any, Generic, Literal, TypedDict, Unpack, get_args, overload

from pydantic import BaseModel, ValidationError
from typing_extensions import TypeForm

from perdure.core.base_record import Json, explain
from perdure.core.context_window import READ_OFFLOADED
from perdure.core.errors import ConfigurationError
from perdure.core.permissions import Mode, PermissionRule, check_role, names_tool
from perdure.core.rate_limits import adopt
from perdure.core.reply_context import ReplyContext
from perdure.core.results import INTERRUPTION_MESSAGE, OutputT
from perdure.core.summary import COMPRESSION_PROMPT, SUMMARY_TEMPLATE, Summary
from perdure.middleware import Middleware, Offloader
from perdure.models.base import Model
from perdure.models.model_strings import resolve_model
from perdure.tools.base import PORTABLE_NAME, StepKind, Tool, ToolOptions, Toolset, seconds
from perdure.tools.functions.callables import label
from perdure.tools.functions.function_tool import FunctionTool
from perdure.tools.handoff import PREFIX, HandoffTool
from perdure.tools.structured_output import StructuredTool

FINAL_ANSWER = "final_answer"
Configure = Callable[["Agent[Any]", ReplyContext], "Agent[Any] | Awaitable[Agent[Any]]"]
Deps = Callable[[ReplyContext], Any]


class AgentOptions(TypedDict, total=False):
    """The arguments that `Agent`'s overloads share."""

    system_prompt: str
    tools: Iterable[Tool | Toolset]
    middleware: Iterable[Middleware]
    execution: Literal["activities", "local"]
    max_iters: int
    token_budget: int | None
    stop_on_reject: bool
    interruption_message: str
    interruption_raise_cancelled_error: bool
    mode: Mode
    rules: Iterable[PermissionRule | Json]
    working_directories: Iterable[str | PathLike[str]]
    confirm_timeout: timedelta | float | None
    external_timeout: timedelta | float | None
    fallback_model: str | Model | None
    max_retries: int
    retry_delay: timedelta | float
    trigger_ratio: float
    reserve_ratio: float
    compression_prompt: str
    summary_schema: type[BaseModel] | Json
    summary_template: str
    tool_result_limit: int
    offloader: Offloader | Literal["store"] | None
    configure: Configure | None
    deps: Deps | None
    answered_by: str | None
    handoffs: Iterable["Agent[Any] | str"]
    affinity: Literal["session"] | None


_ARGUMENTS = {"name", "model", "output_type", *AgentOptions.__optional_keys__}


class Agent(Generic[OutputT]):
    """A definition, with no state: one object serves any number of sessions.

    docs/agents.md describes each argument.
    """

    # Overloads, because mypy infers no union or Literal for a `TypeForm` inside a union.
    @overload
    def __init__(
        self: "Agent[Any]",
        name: str,
        *,
        model: str | Model,
        output_type: Json | None = None,
        **options: Unpack[AgentOptions],
    ) -> None: ...
    @overload
    def __init__(
        self,
        name: str,
        *,
        model: str | Model,
        output_type: TypeForm[OutputT],
        **options: Unpack[AgentOptions],
    ) -> None: ...
    def __init__(
        self,
        name: str,
        *,
        model: str | Model,
        system_prompt: str = "",
        tools: Iterable[Tool | Toolset] = (),
        output_type: Any = None,
        middleware: Iterable[Middleware] = (),
        execution: Literal["activities", "local"] = "activities",
        max_iters: int = 20,
        token_budget: int | None = None,
        stop_on_reject: bool = False,
        interruption_message: str = INTERRUPTION_MESSAGE,
        interruption_raise_cancelled_error: bool = False,
        mode: Mode = "default",
        rules: Iterable[PermissionRule | Json] = (),
        working_directories: Iterable[str | PathLike[str]] = (),
        confirm_timeout: timedelta | float | None = None,
        external_timeout: timedelta | float | None = None,
        fallback_model: str | Model | None = None,
        max_retries: int = 5,
        retry_delay: timedelta | float = 1.0,
        trigger_ratio: float = 0.8,
        reserve_ratio: float = 0.1,
        compression_prompt: str = COMPRESSION_PROMPT,
        summary_schema: type[BaseModel] | Json = Summary,
        summary_template: str = SUMMARY_TEMPLATE,
        tool_result_limit: int = 50_000,
        offloader: Offloader | Literal["store"] | None = "store",
        configure: Configure | None = None,
        deps: Deps | None = None,
        answered_by: str | None = None,
        handoffs: Iterable["Agent[Any] | str"] = (),
        affinity: Literal["session"] | None = None,
    ) -> None:
        self.name = name
        self.model = resolve_model(model)
        self.system_prompt = system_prompt
        self.tools: tuple[Any, ...] = tuple(map(_bound, self._listed("tools", tools)))
        self.output_type = output_type
        self.middleware: Sequence[Middleware] = self._listed("middleware", middleware)
        self.execution = execution
        self.max_iters = max_iters
        self.token_budget = token_budget
        self.stop_on_reject = stop_on_reject
        self.interruption_message = interruption_message
        self.interruption_raise_cancelled_error = interruption_raise_cancelled_error
        self.mode = mode
        self.rules = [self._rule(rule) for rule in self._listed("rules", rules)]
        self.working_directories = tuple(
            Path(directory).expanduser().resolve()
            for directory in self._listed("working_directories", working_directories)
        )
        self.confirm_timeout = seconds(confirm_timeout, "confirm_timeout")
        self.external_timeout = seconds(external_timeout, "external_timeout")
        self.fallback_model = None if fallback_model is None else resolve_model(fallback_model)
        self.max_retries = max_retries
        self.retry_delay = seconds(retry_delay or None, "retry_delay") or 0.0
        self.trigger_ratio = trigger_ratio
        self.reserve_ratio = reserve_ratio
        self.compression_prompt = compression_prompt
        self.summary_tool = StructuredTool("summary", "Record the summary.", summary_schema)
        self.summary_template = summary_template
        self.tool_result_limit = tool_result_limit
        self.offloader = offloader
        self.configure = configure
        self.deps = deps
        self.answered_by = answered_by
        self.handoffs: Sequence[Agent[Any] | str] = self._listed("handoffs", handoffs)
        self.affinity = affinity
        self._handoff_tools = tuple(map(self._handoff_tool, self.handoffs))
        self.output_tool = (
            None if output_type is None else StructuredTool(FINAL_ANSWER, _FINAL, output_type)
        )
        # What these settings were made from, since two that are made alike are not equal.
        self._sources = {"model": model, "fallback_model": fallback_model}
        self._summary_schema = summary_schema
        self._check_settings()
        self._check_parts()

    def __repr__(self) -> str:
        return f"<Agent {self.name}>"

    @property
    def all_tools(self) -> Sequence[Tool | Toolset]:
        """Its `tools`, and those that its `handoffs` stand for."""
        return (*self.tools, *self._handoff_tools)

    def replace(self, **settings: Any) -> "Agent[OutputT]":
        """A copy with some of the constructor's arguments replaced, and checked as they are."""
        current: Json = {name: value for name, value in vars(self).items() if name in _ARGUMENTS}
        current["summary_schema"] = self._summary_schema
        if unknown := settings.keys() - _ARGUMENTS:
            raise ConfigurationError(
                f"Agent {self.name!r} has no setting {min(unknown)!r}. "
                f"Its settings are {', '.join(sorted(_ARGUMENTS))}."
            )
        copy: Agent[OutputT] = Agent(**current | settings)
        copy._sources |= {name: s for name, s in self._sources.items() if name not in settings}
        return copy

    def as_tool(
        self,
        name: str | None = None,
        description: str | None = None,
        **options: Unpack[ToolOptions],
    ) -> Tool:
        """A tool that hands a task to this agent, which works on it in a context of its own."""
        return AgentTool(self, name, description, **options)

    def differences(self, other: "Agent") -> list[str]:
        """The settings that are not the same in `other`."""
        mine, theirs = self._settings(), other._settings()
        return [name for name in mine if mine[name] != theirs.get(name)]

    def _settings(self) -> dict[str, Any]:
        settings = {k: v for k, v in vars(self).items() if not k.startswith("_")}
        del settings["summary_tool"], settings["output_tool"]
        for name, source in self._sources.items():
            if isinstance(source, str):
                settings[name] = (source, getattr(settings[name], "name", None))
        return settings | {"summary_schema": self._summary_schema}

    def _check_settings(self) -> None:
        name = self.name
        valid_name = isinstance(name, str) and bool(PORTABLE_NAME.fullmatch(name))
        self._require(valid_name, "name", "up to 64 of A-Z, a-z, 0-9, _ and -")
        self._require(self.mode in get_args(Mode), "mode", f"one of {', '.join(get_args(Mode))}")
        self._require(self.execution in ("activities", "local"), "execution", "activities or local")
        self._require(self.affinity in ("session", None), "affinity", "'session' or None")
        for text in ("system_prompt", "interruption_message", "compression_prompt"):
            self._require(isinstance(getattr(self, text), str), text, "a string")
        counts = {"max_iters": 1, "max_retries": 0, "tool_result_limit": 1}
        if self.token_budget is not None:
            counts["token_budget"] = 1
        for count, least in counts.items():
            value = getattr(self, count)
            self._require(isinstance(value, int) and value >= least, count, f"{least} or more")
        for ratio in ("trigger_ratio", "reserve_ratio"):
            value = getattr(self, ratio)
            in_range = isinstance(value, float) and 0 < value < 0.9
            self._require(in_range, ratio, "a number strictly between 0 and 0.9")
        check_role(self.answered_by, f"Agent {name!r}")
        for function, takes in {"configure": "the agent and a", "deps": "a"}.items():
            is_function = getattr(self, function) is None or callable(getattr(self, function))
            self._require(is_function, function, f"a function of {takes} ReplyContext")
        fields = self.summary_tool.input_schema.get("properties", {})
        remedy = f"a template with slots from summary_schema ({', '.join(fields)})"
        try:
            self.summary_template.format_map(dict.fromkeys(fields, ""))
        except (ValueError, LookupError, AttributeError):
            self._require(False, "summary_template", remedy)

    def _check_parts(self) -> None:
        is_offloader = self.offloader in ("store", None) or isinstance(self.offloader, Offloader)
        self._require(is_offloader, "offloader", "'store', None or an Offloader")
        are_middleware = all(isinstance(layer, Middleware) for layer in self.middleware)
        self._require(are_middleware, "middleware", "instances of Middleware subclasses")
        for model in filter(None, (self.model, self.fallback_model)):
            adopt(model.rate_limit, f"Model {model.name}")
        taken = {READ_OFFLOADED} if self.offloader == "store" else set()
        taken |= {FINAL_ANSWER} if self.output_tool else set()
        for tool in self.all_tools:
            if not isinstance(tool, Tool | Toolset):
                raise ConfigurationError(
                    f"Agent {self.name!r}: {label(tool)} is not a tool. "
                    "Decorate a function with @tool, pass any callable to tool(), "
                    "or call as_tool() on an agent."
                )
            if isinstance(tool, FunctionTool):
                tool.check_usable()
            if isinstance(tool, Tool):
                if tool.name in taken:
                    raise name_taken(self, tool)
                taken.add(tool.name)
                tool._check_subject()
        self._check_rules()

    def _check_rules(self) -> None:
        """A deny rule that matches nothing would let the tool run, and nobody would notice."""
        family = _family(self)
        is_named = any(isinstance(to, str) for member in family[1:] for to in member.handoffs)
        if is_named or not all(map(_has_fixed_tools, family)):
            return
        tools = _governed_tools(self, self.all_tools)
        for rule in unmatched_rules(self, self.all_tools):
            names = sorted({tool.name for tool in tools})
            raise ConfigurationError(
                f"Agent {self.name!r}: its {rule.behavior} rule for {rule.tool_name!r} names none "
                f"of its tools ({', '.join(names) or 'it has none'}). Correct it, or drop it."
            )
        for rule in self.rules:
            named = (tool for tool in tools if names_tool(rule.tool_name, tool.name))
            if rule.rule_content and not any(map(_judges_content, named)):
                raise ConfigurationError(
                    f"Agent {self.name!r}: its {rule.behavior} rule for {rule.tool_name!r} has "
                    "rule_content, which that tool cannot judge. Leave rule_content out, or give "
                    "the tool a match_rule."
                )

    def _require(self, condition: bool, setting: str, remedy: str) -> None:
        if not condition:
            raise ConfigurationError(
                f"Agent {self.name!r}: {setting} is {label(getattr(self, setting))}. Give {remedy}."
            )

    def _listed(self, setting: str, values: Any) -> tuple[Any, ...]:
        if isinstance(values, str | dict | BaseModel) or not isinstance(values, Iterable):
            raise ConfigurationError(
                f"Agent {self.name!r}: {setting} is {label(values)}. Give a list."
            )
        return tuple(values)

    def _handoff_tool(self, target: "Agent[Any] | str") -> HandoffTool:
        name = target.name if isinstance(target, Agent) else target
        if not (isinstance(name, str) and name and PORTABLE_NAME.fullmatch(PREFIX + name)):
            raise ConfigurationError(
                f"Agent {self.name!r}: handoffs has {label(target)}. Give agents or their names, "
                f"of up to {64 - len(PREFIX)} of A-Z, a-z, 0-9, _ and -."
            )
        return HandoffTool(name)

    def _rule(self, rule: PermissionRule | Json) -> PermissionRule:
        try:
            return PermissionRule.model_validate(rule)
        except ValidationError as error:
            raise ConfigurationError(
                f"Agent {self.name!r}: a rule is malformed: {explain(error)}. "
                "Give tool_name, behavior and, if you like, rule_content."
            ) from None


def _bound(entry: Any) -> Any:
    """From Python 3.13, `@classmethod` above `@tool` gives a method, and no longer a tool."""
    if isinstance(entry, MethodType) and isinstance(entry.__func__, FunctionTool):
        return entry.__func__.__get__(entry.__self__)
    return entry


_FINAL = "Give your final answer. Call this once, when you are done."
_TASK = {"type": "string", "description": "The whole task. The agent sees nothing else."}


class AgentTool(Tool):
    """A call of this tool is served by a reply of `agent`, in a child workflow."""

    _step_kind = StepKind.SUB_AGENT

    def __init__(
        self,
        agent: Agent,
        name: str | None,
        description: str | None,
        **options: Unpack[ToolOptions],
    ) -> None:
        own = {"permission", "concurrency_safe", "confirm_timeout", "answered_by"}
        if misplaced := options.keys() - own:
            raise ConfigurationError(
                f"as_tool() takes no {min(misplaced)}. Set it on the tools of {agent.name!r}."
            )
        is_safe = all(isinstance(one, Tool) and one.is_concurrency_safe for one in agent.all_tools)
        options.setdefault("concurrency_safe", is_safe)
        # Delegating changes nothing by itself: each call of the sub-agent is judged in turn.
        options["read_only"] = options.get("permission", "allow") == "allow"
        super().__init__(
            name or agent.name,
            description or f"Hand a task to the agent {agent.name}, and get its answer.",
            {"type": "object", "properties": {"task": _TASK}, "required": ["task"]},
            **options,
        )
        self.agent = agent
        self._leads_to_effects = not _has_fixed_tools(agent) or any(
            tool._leads_to_effects or not tool.is_read_only for tool in agent.tools
        )


def sub_agents_of(agent: Agent) -> list[Agent]:
    return [tool.agent for tool in agent.tools if isinstance(tool, AgentTool)]


def unmatched_rules(agent: Agent, tools: Iterable[Tool | Toolset]) -> list[PermissionRule]:
    """The agent's rules that name none of `tools`, and no known tool of a sub-agent."""
    names = {READ_OFFLOADED, *(tool.name for tool in _governed_tools(agent, tools))}
    return [r for r in agent.rules if not any(names_tool(r.tool_name, name) for name in names)]


def _governed_tools(agent: Agent, own: Iterable[Tool | Toolset]) -> list[Tool]:
    below = (tool for member in _family(agent)[1:] for tool in member.all_tools)
    return [tool for tool in (*own, *below) if isinstance(tool, Tool)]


def _family(agent: Agent) -> list[Agent]:
    """The agent, and all whose calls its rules govern: its sub-agents, and their successors."""
    family = [agent]
    for member in family:
        successors = () if member is agent else member.handoffs
        related = (*sub_agents_of(member), *(one for one in successors if isinstance(one, Agent)))
        family += (one for one in related if one not in family)
    return family


def _has_fixed_tools(agent: Agent) -> bool:
    return not (agent.configure or any(isinstance(one, Toolset) for one in agent.tools))


def _judges_content(tool: Tool) -> bool:
    return getattr(tool.match_rule, "__func__", None) is not Tool.match_rule


def check_handoffs(agent: Agent, served: Collection[str]) -> None:
    if unknown := {tool.target for tool in agent._handoff_tools}.difference(served):
        raise ConfigurationError(
            f"Agent {agent.name!r} has a handoff to {min(unknown)!r}, but the agents here are "
            f"{', '.join(sorted(served))}. Correct the name, or serve that agent too."
        )


def name_taken(agent: Agent, tool: Tool) -> ConfigurationError:
    return ConfigurationError(
        f"Agent {agent.name!r}: the tool name {tool.name!r} is taken. "
        "Rename one with @tool(name=...), or give its MCP server a prefix."
    )


def by_name(agents: Iterable[Agent]) -> dict[str, Agent]:
    """The agents, all their sub-agents, and all to which they hand off."""
    found: dict[str, Agent] = {}
    queue = list(agents)
    for agent in queue:
        if not isinstance(agent, Agent):
            raise ConfigurationError(
                f"{label(agent)} is not an Agent. Give a list of Agent objects."
            )
        if agent.name not in found:
            found[agent.name] = agent
            queue += sub_agents_of(agent)
            queue += (target for target in agent.handoffs if isinstance(target, Agent))
        elif found[agent.name] is not agent:
            raise ConfigurationError(
                f"Two agents are called {agent.name!r}. Rename one. To vary an agent for each "
                "reply, serve it once and give it a configure function."
            )
    for agent in found.values():
        check_handoffs(agent, found)
    return found
