"""An agent: a model, tools, and the settings of their loop."""

from collections.abc import Awaitable, Callable, Collection, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields
from datetime import timedelta
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, Literal, TypedDict, Unpack, get_args, overload

from pydantic import BaseModel, ValidationError
from typing_extensions import TypeForm

from perdure.agent_version import version_of
from perdure.core.base_record import Json, explain
from perdure.core.context.context_window import READ_OFFLOADED
from perdure.core.context.summary import COMPRESSION_PROMPT, SUMMARY_TEMPLATE, Summary
from perdure.core.errors import ConfigurationError
from perdure.core.ledger.bounds import Budget
from perdure.core.records.rate_limits import adopt
from perdure.core.records.reply_context import ReplyContext
from perdure.core.records.results import INTERRUPTION_MESSAGE, OutputT
from perdure.core.safety.permissions import Mode, PermissionRule, check_role
from perdure.core.turns.routed_calls import CALL_TOOL
from perdure.middleware import Middleware, Offloader
from perdure.models.base import Model
from perdure.models.model_strings import resolve_model
from perdure.tools.base import Tool, Toolset
from perdure.tools.functions.callables import label
from perdure.tools.functions.function_tool import FunctionTool, as_bound
from perdure.tools.handoff import PREFIX, HandoffTool
from perdure.tools.hidden import HiddenTools, unfolded
from perdure.tools.options import PORTABLE_NAME, Escalation, ToolOptions, escalation, seconds
from perdure.tools.rule_checks import check_rules
from perdure.tools.structured_output import StructuredTool
from perdure.tools.sub_agent import AgentTool, sub_agents_of

FINAL_ANSWER = "final_answer"
_FINAL = "Give your final answer. Call this once, when you are done."
Configure = Callable[["Agent[Any]", ReplyContext], "Agent[Any] | Awaitable[Agent[Any]]"]
Deps = Callable[[ReplyContext], Any]


class AgentOptions(TypedDict, total=False):
    """The keyword arguments that `Agent` accepts, as type checkers see them."""

    system_prompt: str
    tools: Iterable[Tool | Toolset]
    middleware: Iterable[Middleware]
    execution: Literal["activities", "local"]
    max_iters: int
    token_budget: int | None
    budget: Budget | None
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
    remind_after: timedelta | float | None
    escalate: Escalation | None
    handoffs: Iterable["Agent[Any] | str"]
    affinity: Literal["session"] | None
    retention: timedelta | float | None
    version: str | None


@dataclass(eq=False, repr=False)
class Agent(Generic[OutputT]):
    """A definition, with no state: one object serves any number of sessions.

    docs/reference-agents.md describes each argument.
    """

    # Each field has the type that the agent holds. `AgentOptions` has the types that it accepts.
    name: str
    _: KW_ONLY
    model: Model
    system_prompt: str = ""
    tools: tuple[Any, ...] = ()
    output_type: Any = None
    middleware: Sequence[Middleware] = ()
    execution: Literal["activities", "local"] = "activities"
    max_iters: int = 20
    token_budget: int | None = None
    budget: Budget | None = None
    stop_on_reject: bool = False
    interruption_message: str = INTERRUPTION_MESSAGE
    interruption_raise_cancelled_error: bool = False
    mode: Mode = "default"
    rules: list[PermissionRule] = field(default_factory=list)
    working_directories: tuple[Path, ...] = ()
    confirm_timeout: float | None = None
    external_timeout: float | None = None
    fallback_model: Model | None = None
    max_retries: int = 5
    retry_delay: float = 1.0
    trigger_ratio: float = 0.8
    reserve_ratio: float = 0.1
    compression_prompt: str = COMPRESSION_PROMPT
    summary_schema: type[BaseModel] | Json = Summary
    summary_template: str = SUMMARY_TEMPLATE
    tool_result_limit: int = 50_000
    offloader: Offloader | Literal["store"] | None = "store"
    configure: Configure | None = None
    deps: Deps | None = None
    answered_by: str | None = None
    remind_after: float | None = None
    escalate: tuple[float, str] | None = None
    handoffs: Sequence["Agent[Any] | str"] = ()
    affinity: Literal["session"] | None = None
    retention: float | None = None
    version: str = None  # type: ignore[assignment]

    if TYPE_CHECKING:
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
        def __init__(self, name: str, **settings: Any) -> None: ...

    def __post_init__(self) -> None:
        # Two models that are made from one string are not equal, so `differences` needs the string.
        self._sources: Json = {"model": self.model, "fallback_model": self.fallback_model}
        self.model = resolve_model(self.model)
        self.tools = tuple(map(as_bound, self._listed("tools")))
        self.middleware = self._listed("middleware")
        self.rules = [self._rule(rule) for rule in self._listed("rules")]
        self.working_directories = tuple(
            Path(folder).expanduser().resolve() for folder in self._listed("working_directories")
        )
        self.confirm_timeout = seconds(self.confirm_timeout, "confirm_timeout")
        self.external_timeout = seconds(self.external_timeout, "external_timeout")
        self.remind_after = seconds(self.remind_after, "remind_after")
        self.retention = seconds(self.retention, "retention")
        self.escalate = escalation(self.escalate, f"Agent {self.name!r}")
        if self.fallback_model is not None:
            self.fallback_model = resolve_model(self.fallback_model)
        self.retry_delay = seconds(self.retry_delay or None, "retry_delay") or 0.0
        self.summary_tool = StructuredTool("summary", "Record the summary.", self.summary_schema)
        self.handoffs = self._listed("handoffs")
        self._handoff_tools = tuple(map(self._handoff_tool, self.handoffs))
        self.output_tool: StructuredTool | None = None
        if self.output_type is not None:
            self.output_tool = StructuredTool(FINAL_ANSWER, _FINAL, self.output_type)
        self._check_settings()
        self._check_parts()
        check_rules(self)
        self._given_version: str | None = self.version
        self.version = self.version or version_of(self)

    def __repr__(self) -> str:
        return f"<Agent {self.name}>"

    @property
    def all_tools(self) -> Sequence[Tool | Toolset]:
        """The agent's `tools`, hidden ones included, and one tool for each of its `handoffs`."""
        return tuple(unfolded(self._listed_tools))

    @property
    def _listed_tools(self) -> Sequence[Tool | Toolset]:
        """What makes up the model's list."""
        return (*self.tools, *self._handoff_tools)

    @property
    def _hidden(self) -> HiddenTools | None:
        return next((one for one in self.tools if isinstance(one, HiddenTools)), None)

    def replace(self, **settings: Any) -> "Agent[OutputT]":
        """A copy of the agent with some settings replaced, checked as a new agent is."""
        current = self._settings()
        if unknown := settings.keys() - current.keys():
            raise ConfigurationError(
                f"Agent {self.name!r} has no setting {min(unknown)!r}. "
                f"Its settings are {', '.join(sorted(current))}."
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
        mine, theirs = self._comparable_settings(), other._comparable_settings()
        return [name for name in mine if mine[name] != theirs[name]]

    def _settings(self) -> Json:
        settings = {setting.name: getattr(self, setting.name) for setting in fields(Agent)}
        return settings | {"version": self._given_version}

    def _comparable_settings(self) -> Json:
        settings = self._settings()
        for name, source in self._sources.items():
            if isinstance(source, str):
                settings[name] = (source, getattr(settings[name], "name", None))
        return settings

    def _check_settings(self) -> None:
        name = self.name
        valid_name = isinstance(name, str) and bool(PORTABLE_NAME.fullmatch(name))
        self._require(valid_name, "name", "up to 64 of A-Z, a-z, 0-9, _ and -")
        self._require(self.mode in get_args(Mode), "mode", f"one of {', '.join(get_args(Mode))}")
        self._require(self.execution in ("activities", "local"), "execution", "activities or local")
        self._require(self.affinity in ("session", None), "affinity", "'session' or None")
        for text in ("system_prompt", "interruption_message", "compression_prompt"):
            self._require(isinstance(getattr(self, text), str), text, "a string")
        version = "v" if self.version is None else self.version
        is_label = isinstance(version, str) and 0 < len(version) <= 64 and version.isprintable()
        self._require(is_label, "version", "up to 64 printable characters, such as '2026-12-31'")
        counts = {"max_iters": 1, "max_retries": 0, "tool_result_limit": 1}
        if self.token_budget is not None:
            counts["token_budget"] = 1
        for count, least in counts.items():
            value = getattr(self, count)
            self._require(isinstance(value, int) and value >= least, count, f"{least} or more")
        self._require(isinstance(self.budget, Budget | None), "budget", "a Budget(usd, per=...)")
        for ratio in ("trigger_ratio", "reserve_ratio"):
            value = getattr(self, ratio)
            in_range = isinstance(value, float) and 0 < value < 0.9
            self._require(in_range, ratio, "a number strictly between 0 and 0.9")
        check_role(self.answered_by, f"Agent {name!r}")
        for function, takes in {"configure": "the agent and a", "deps": "a"}.items():
            is_function = getattr(self, function) is None or callable(getattr(self, function))
            self._require(is_function, function, f"a function of {takes} ReplyContext")
        slots = self.summary_tool.input_schema.get("properties", {})
        remedy = f"a template with slots from summary_schema ({', '.join(slots)})"
        try:
            self.summary_template.format_map(dict.fromkeys(slots, ""))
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
        taken |= {CALL_TOOL} if self._hidden else set()
        if sum(isinstance(one, HiddenTools) for one in self.tools) > 1:
            raise ConfigurationError(
                f"Agent {self.name!r} has more than one ToolSearch. Give all the tools to one."
            )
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

    def _require(self, condition: bool, setting: str, remedy: str) -> None:
        if not condition:
            raise ConfigurationError(
                f"Agent {self.name!r}: {setting} is {label(getattr(self, setting))}. Give {remedy}."
            )

    def _listed(self, setting: str) -> tuple[Any, ...]:
        values = getattr(self, setting)
        is_list = isinstance(values, Iterable) and not isinstance(values, str | dict | BaseModel)
        self._require(is_list, setting, "a list")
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
    """The agents, their sub-agents, and every agent to which one of them hands off."""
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


def family_of(agent: Agent, others: Iterable[Agent] = ()) -> dict[str, Agent]:
    """Like `by_name`, for a changed agent beside the others. Of namesakes, the first counts."""
    found: dict[str, Agent] = {}
    for first in (agent, *others):
        for member in (queue := [first]):
            if not isinstance(member, Agent):
                raise ConfigurationError(f"{label(member)} is not an Agent. Give an Agent object.")
            if member.name not in found:
                found[member.name] = member
                queue += sub_agents_of(member)
                queue += (target for target in member.handoffs if isinstance(target, Agent))
    for member in found.values():
        check_handoffs(member, found)
    return found
