"""Tools made from typed callables."""

from collections.abc import Callable
from copy import copy
from dataclasses import replace
from functools import partial
from types import MethodType
from typing import TYPE_CHECKING, Any, Concatenate, Generic, ParamSpec, TypeVar, Unpack, overload
from weakref import WeakValueDictionary

from perdure.core.base_record import Json
from perdure.core.errors import ConfigurationError
from perdure.tools.base import Tool, ToolContext
from perdure.tools.functions.annotations import Scope
from perdure.tools.functions.callables import Target, label, target_of
from perdure.tools.functions.docstrings import Docstring
from perdure.tools.functions.parameters import Parameters, check_parameters
from perdure.tools.functions.secret_masking import mask
from perdure.tools.options import ToolOptions
from perdure.tools.running import call_off_loop
from perdure.tools.validation.json_schema import JsonSchema
from perdure.tools.validation.time_limit import run_check

P = ParamSpec("P")
Q = ParamSpec("Q")
R = TypeVar("R")
T = TypeVar("T")
# What `_resolve` sets.
_RESOLVED = ("description", "input_schema", "_input_shape", "_parameters")


class FunctionTool(Tool, Generic[P, R]):
    """A callable as a tool. Calling it still calls the function.

    In a class body it acts as a method does: each instance has a tool that is bound to it.
    """

    _reads_exact_numbers = True

    def __init__(
        self,
        function: Callable[P, R],
        name: str | None = None,
        description: str | None = None,
        **options: Unpack[ToolOptions],
    ) -> None:
        self._binds_class = isinstance(function, classmethod)
        is_wrapped = isinstance(function, classmethod | staticmethod)
        self.function: Callable[..., R] = function.__func__ if is_wrapped else function  # type: ignore[attr-defined]
        target = _inspect(self.function, name)
        if type(wrapped := target.tool) is FunctionTool:
            description, options = description or wrapped._description, wrapped._options | options
        self._description: str | None = description
        self._options: ToolOptions = options
        self._is_unbound = self._binds_class or target.awaits_instance
        self._target = replace(target, parameters=target.parameters[self._is_unbound :])
        self._bound: WeakValueDictionary[int, FunctionTool[P, R]] = WeakValueDictionary()
        check_parameters(name or target.name, self._target.parameters)
        self._set_options(name or target.name, options)

        instance = target.instance
        owner = instance if isinstance(instance, type | None) else type(instance)
        self._waiting_scope: Scope | None = Scope(target.function, owner)
        self._resolve(may_wait=True)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return self.function(*args, **kwargs)

    @overload
    def __get__(self, instance: None, owner: type | None = None) -> "FunctionTool[..., R]": ...
    @overload
    def __get__(
        self: "FunctionTool[Concatenate[T, Q], R]", instance: T, owner: type | None = None
    ) -> "FunctionTool[Q, R]": ...
    @overload
    def __get__(self, instance: object, owner: type | None = None) -> "FunctionTool[..., R]": ...
    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        if self._binds_class:
            instance = owner or type(instance)
        if instance is None or not self._is_unbound:
            return self
        # Not kept on the instance, which may be frozen, and whose copies would share the tool.
        # The tool holds its instance, so the id is not reused for as long as the entry lasts.
        if (bound := self._bound.get(id(instance))) is None:
            bound = copy(self)
            bound.function = MethodType(self.function, instance)
            bound._target = replace(self._target, instance=instance)
            bound._is_unbound = bound._binds_class = False
            self._bound[id(instance)] = bound
        return bound

    if not TYPE_CHECKING:  # or a type checker would let any attribute pass

        def __getattr__(self, name: str) -> Any:
            """A tool whose types were not yet defined reads them when it is first used."""
            if name not in _RESOLVED or not vars(self).get("_waiting_scope"):
                raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
            self._resolve(may_wait=False)
            return vars(self)[name]

    def check_usable(self) -> None:
        """Raise `ConfigurationError` if an agent cannot call this tool as it is."""
        if self._is_unbound:
            raise ConfigurationError(
                f"Tool {self.name!r} is a method, and has no instance. Take it from one, as in "
                f"tools=[instance.{self._target.name}]."
            )
        self._resolve(may_wait=False)

    async def run(self, ctx: ToolContext, input: Json) -> Any:
        """Call the function, with the input converted to its parameters' types."""
        bind = partial(self._parameters.bind, self.function, ctx, input)
        return await call_off_loop(await run_check(bind, None))

    def mask_error(self, text: str) -> str:
        """An error's text without the secrets that were bound to the function."""
        target = self._target
        hidden = [*target.bound, *(field.default for field in self._parameters.hidden.values())]
        defaults = [getattr(p.default, "default", p.default) for p in target.parameters]
        return mask(text, hidden, holders=[target.instance, *defaults])

    def _typed(self, input: Json) -> Json:
        typed: Json = self._parameters.shape.convert(input)
        return typed

    @property
    def _self_of_methods(self) -> object:
        return self._target.instance

    def _resolve(self, *, may_wait: bool) -> None:
        if (scope := self._waiting_scope) is None:
            return
        docstring = Docstring(self._target.docstring)
        try:
            parameters = Parameters(
                self.name,
                self._target.parameters,
                docstring.notes,
                scope.names(may_wait=may_wait),
                scope.local_names(),
            )
        except NameError as error:
            if may_wait and scope.may_define(error.name):
                return
            raise ConfigurationError(
                f"Tool {self.name!r}: the type of a parameter cannot be read ({error}). Define it "
                "before the agent, or import it at the top of the module, not under TYPE_CHECKING."
            ) from None
        JsonSchema.checked(parameters.shape.schema, f"Tool {self.name!r}")
        self._effects.check(parameters.shape.schema.get("properties", {}))
        self._parameters, self._input_shape = parameters, parameters.shape
        self._waiting_scope = None
        self.input_schema = parameters.shape.schema
        self.description = self._description or docstring.description(parameters.unused_notes)


@overload
def tool(function: Callable[P, R], /, **options: Unpack[ToolOptions]) -> FunctionTool[P, R]: ...
@overload
def tool(
    *, name: str | None = None, description: str | None = None, **options: Unpack[ToolOptions]
) -> Callable[[Callable[P, R]], FunctionTool[P, R]]: ...
def tool(function: Any = None, /, **options: Any) -> Any:
    """Make a tool of a typed callable or generator, sync or async.

    The signature gives the schema and the docstring the descriptions. By default the tool asks a
    person first, runs alone, and runs at most once.
    """
    if function is None:
        return partial(FunctionTool, **options)
    if not (callable(function) or isinstance(function, classmethod)):
        raise ConfigurationError(f"@tool got {label(function)}. Give its options as keywords.")
    return FunctionTool(function, **options)


def as_bound(entry: Any) -> Any:
    """From Python 3.13, `@classmethod` above `@tool` gives a method, and no longer a tool."""
    if isinstance(entry, MethodType) and isinstance(entry.__func__, FunctionTool):
        return entry.__func__.__get__(entry.__self__)
    return entry


def _inspect(function: Callable[..., Any], name: str | None) -> Target:
    try:
        return target_of(function)
    except (AttributeError, TypeError, ValueError) as error:
        raise ConfigurationError(
            f"Tool {name or label(function)!r}: its signature cannot be read ({error}). "
            "Wrap it in a function with typed parameters."
        ) from None
