"""What the runtime asks of a tool."""

import threading
from abc import ABC
from collections.abc import Awaitable, Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import partial
from pathlib import Path
from typing import Any, Generic, Unpack, cast, get_args

from typing_extensions import TypeVar

from perdure.core.base_record import Json
from perdure.core.errors import ConfigurationError
from perdure.core.ledger.terms import Terms
from perdure.core.records.rate_limits import adopt
from perdure.core.records.reply_context import ReplyContext
from perdure.core.safety.effects import subject_key
from perdure.core.safety.permissions import (
    PermissionContext,
    PermissionDecision,
    PermissionRule,
)
from perdure.core.text import clip
from perdure.tools.effect_options import EffectOptions, bind
from perdure.tools.options import PermissionAnswer, ToolOptions, check_options, escalation, seconds
from perdure.tools.running import call_off_loop
from perdure.tools.validation.json_schema import JsonSchema, Shape

DepsT = TypeVar("DepsT", default=Any, covariant=True)
"""What an agent's `deps` gives."""


@dataclass(frozen=True, kw_only=True)
class ToolContext(ReplyContext, Generic[DepsT]):
    """Where a call comes from. A tool receives it by declaring a parameter of this type."""

    call_id: str = ""
    idempotency_key: str = ""
    """A key that is the same each time this call runs, and different for every other call.

    With `once` it comes from the call's key, so a later try in place of a failed one has it too.
    """
    working_directories: tuple[Path, ...] = ()
    rules: tuple[tuple[PermissionRule, tuple[Path, ...]], ...] = field(default=(), repr=False)
    """The permission rules in force, each with the folders where its relative paths start."""
    home: Path | None = None
    """The worker's Perdure home, for files that belong to its host. It may not exist yet."""
    undoes: str | None = None
    """In an `undo`, the id of the call that it reverses."""
    approved_by: tuple[str, ...] = ()
    """The people who have approved this call, as far as they were named."""
    deps: DepsT = field(default=None, repr=False)  # type: ignore[assignment]
    cancellation: threading.Event = field(default_factory=threading.Event, repr=False)
    """An event that an interrupt or a timeout sets. A sync tool can wait on it, and not sleep."""
    _withheld_tools: Callable[[], Awaitable[Sequence[str]]] | None = field(
        default=None, repr=False, compare=False
    )

    @property
    def cancelled(self) -> bool:
        """Whether the call has been told to stop."""
        return self.cancellation.is_set()


def exactly(properties: Json, *required: str) -> Json:
    """The input schema of a built-in tool. A field that it would ignore is refused."""
    schema = {"type": "object", "properties": properties, "additionalProperties": False}
    return schema | {"required": [*required]} if required else schema


class StepKind(Enum):
    """What becomes of a valid call of a tool."""

    RUN = auto()
    """The worker runs the tool."""
    PAGE = auto()
    """The worker runs the tool, whose result is a page that is already cut to size."""
    EXTERNAL = auto()
    """The reply waits for someone to give the result."""
    SUB_AGENT = auto()
    """A reply of another agent gives the result."""
    OUTPUT = auto()
    """The input is the reply's typed output. It has no effect, so nobody is asked."""
    SLEEP = auto()
    """The reply waits on a timer."""
    QUESTION = auto()
    """The reply waits for its owner to give the result, or to send a message."""
    TASK = auto()
    """The call looks at, waits for or stops a background task."""
    HANDOFF = auto()
    """The reply goes on with another agent."""


class Tool:
    """A tool with a raw JSON Schema. Subclass it, and override `run` and any of the checks."""

    may_fail_halfway = False
    """Whether a call that ends with an error may have had its effect all the same."""
    _reads_exact_numbers = False
    """Whether its input may hold `19.90` as written, which takes a subclass of float."""
    _leads_to_effects = False
    """Whether a call may have effects through other calls, even if it is read-only itself."""

    def __init__(
        self, name: str, description: str, input_schema: Json, **options: Unpack[ToolOptions]
    ) -> None:
        self._set_options(name, options)
        if not isinstance(input_schema, dict) or input_schema.get("type", "object") != "object":
            raise ConfigurationError(
                f'Tool {name!r}: its input must be an object. Give a schema of "type": "object".'
            )
        self.description = description
        self.input_schema = input_schema
        self._input_shape: Shape = JsonSchema.checked(input_schema, f"Tool {name!r}")
        if "properties" in input_schema:
            self._effects.check(input_schema["properties"])

    def _set_options(self, name: str, options: ToolOptions) -> None:
        check_options(name, options)
        read_only, external = options.get("read_only", False), options.get("external", False)
        self.is_storage_only = storage_only = options.get("storage_only", False)
        is_free = (read_only or external or storage_only) and not options.get("approvals")
        permission = options.get("permission", "allow" if is_free else "ask")
        self.name = name
        self.is_read_only = read_only
        self.is_external_tool = external
        self.is_concurrency_safe = options.get("concurrency_safe", read_only)
        self.is_idempotent = options.get("idempotent", read_only or storage_only)
        self._permission_function = permission if callable(permission) else None
        fixed = "ask" if callable(permission) else permission
        self.permission = PermissionDecision(fixed) if isinstance(fixed, str) else fixed
        self.approvals = options.get("approvals")
        self.remind_after = seconds(options.get("remind_after"), "remind_after")
        self.escalate = escalation(options.get("escalate"), f"Tool {name!r}")
        after = seconds(options.get("reconcile_after"), "reconcile_after")
        self._effects = EffectOptions.of(name, options, after)
        self.answered_by = options.get("answered_by")
        self.rate_limit = adopt(options.get("rate_limit"), f"Tool {name}")
        subject = options.get("subject")
        self._subject = [subject] if isinstance(subject, str) else subject
        self.background = options.get("background", False)
        self.retries = options.get("retries", 0)
        self.on_unknown = options.get("on_unknown", "report")
        self.timeout = seconds(options.get("timeout"), "timeout")
        self.confirm_timeout = seconds(options.get("confirm_timeout"), "confirm_timeout")
        self.external_timeout = seconds(options.get("external_timeout"), "external_timeout")

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name}>"

    @property
    def _step_kind(self) -> StepKind:
        return StepKind.EXTERNAL if self.is_external_tool else StepKind.RUN

    def run(self, ctx: ToolContext, input: Json) -> Any:
        """Do the work. An override may be a function or a generator, sync or async."""
        raise NotImplementedError(f"Tool {self.name} must override run(), or be external.")

    def validate(self, input: Json) -> None:
        """Raise `InputRefused`, with a message for the model, if `input` will not do."""
        self._input_shape.check(input)

    def mask_error(self, text: str) -> str:
        """An error's text without what is private to this tool, for the model and the log."""
        return text

    async def check_permissions(
        self, input: Json, context: PermissionContext
    ) -> PermissionDecision:
        """The tool's own answer, which the mode and the rules may overrule."""
        if self._permission_function is None:
            return self.permission
        answer = await call_off_loop(
            partial(self._permission_function, self._typed(input), context)
        )
        if isinstance(answer, PermissionDecision):
            return answer
        if not (isinstance(answer, str) and answer in get_args(PermissionAnswer)):
            raise ConfigurationError(
                f"The permission function of {self.name} returned {clip(repr(answer), 80)}. "
                f"Return a PermissionDecision, or one of {', '.join(get_args(PermissionAnswer))}."
            )
        return PermissionDecision(cast(PermissionAnswer, answer))

    def _with_defaults(self, input: Json) -> Json:
        fields = self.input_schema.get("properties", {}).items()
        return {
            n: f["default"] for n, f in fields if isinstance(f, dict) and "default" in f
        } | input

    def _typed(self, input: Json) -> Json:
        """A copy of a valid input, as the tool's own code gets it."""
        return deepcopy(self._with_defaults(input))

    def _is_for_background(self, input: Json) -> bool:
        option = self.background
        return bool(option(self._typed(input))) if callable(option) else option

    def _terms(self, input: Json, ctx: ReplyContext, session: str) -> Terms:
        return self._effects.terms(self._with_defaults(input), self._typed(input), ctx, session)

    def _bind_reconcile(self, ctx: ToolContext, input: Json) -> partial[Any]:
        function = self._effects.reconcile or (lambda: None)  # a deploy may have removed it
        return bind(function, ctx, self._typed(input), self._self_of_methods)

    def _bind_undo(self, ctx: ToolContext, input: Json, output: str | None) -> partial[Any]:
        assert self._effects.undo is not None
        return bind(self._effects.undo, ctx, self._typed(input), self._self_of_methods, output)

    @property
    def _self_of_methods(self) -> object:
        """What a `reconcile` or an `undo` that is a method gets as `self`."""
        return self

    def check_read_only(self, input: Json) -> bool:
        """Whether this call changes nothing. Override it if that depends on the input."""
        return self.is_read_only

    def _is_no_effect(self, input: Json) -> bool:
        """Whether a call stays out of the ledger, and can neither be in doubt nor hold another."""
        return self.is_storage_only or self.check_read_only(input)

    @property
    def _may_have_effects(self) -> bool:
        return self._leads_to_effects or not (self.is_read_only or self.is_storage_only)

    def match_rule(self, rule: PermissionRule, input: Json, context: PermissionContext) -> bool:
        """Whether a rule for this tool that has `rule_content` covers this call.

        A tool that does not override this cannot judge. So it lets no such rule allow a call, and
        takes every other to match.
        """
        return rule.behavior != "allow"

    def subject_of(self, input: Json, context: PermissionContext) -> str | None:
        """What a call is about. A call in doubt holds no later one that is about something else."""
        if self._subject is None:
            return None
        if callable(self._subject):
            values = [self._subject(input)]
        else:
            fields = self.input_schema.get("properties", {})
            values = [input.get(name, fields[name].get("default")) for name in self._subject]
        return None if None in values else subject_key(values)

    def _check_subject(self) -> None:
        names = () if callable(self._subject) else self._subject or ()
        if unknown := set(names).difference(known := self.input_schema.get("properties", {})):
            raise ConfigurationError(
                f"Tool {self.name!r}: subject names {min(unknown)!r}, which is no parameter. "
                f"Choose from {', '.join(known) or 'its parameters'}, or give a function."
            )

    def diff(self, ctx: ToolContext, input: Json) -> str | None:
        """What a call would change now, as a unified diff, which its approver sees with the input.

        It runs on a thread, with no `deps`, when the call asks and again before it runs. If the
        lines that it adds or removes then differ, the call asks again.
        """
        return None

    def suggested_rules(self, input: Json, context: PermissionContext) -> list[PermissionRule]:
        """What "always allow" means for this call."""
        return [PermissionRule(tool_name=self.name, behavior="allow", source="suggested")]


class Toolset(ABC):  # noqa: B024 (a subclass may mark abstract methods of its own)
    """Tools and instructions that are only known at run time, such as those of an MCP server.

    Its tools are listed before every model call and tool call, so keep them cheap.
    """

    background = False
    """Set this if any of its tools may run in the background, and it is hidden or may gain one."""

    async def tools(self) -> Sequence[Tool]:
        """The current tools."""
        return ()

    async def tools_for(self, ctx: ReplyContext) -> Sequence[Tool]:
        """Override this in place of `tools` if they depend on the reply."""
        return await self.tools()

    async def instructions(self, ctx: ReplyContext) -> str:
        """Text to follow the agent's system prompt."""
        return ""

    async def after_compression(self, ctx: ReplyContext) -> str:
        """Text to follow a new summary, for what the model must go on knowing word for word."""
        return ""

    async def aclose(self) -> None:  # noqa: B027
        """Release connections. Runs when a worker stops; the set may be used again later."""
