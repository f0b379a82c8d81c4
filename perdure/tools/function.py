"""Tools made from typed functions."""

import inspect
import typing
from collections.abc import Callable
from functools import partial
from typing import Any, Generic, ParamSpec, TypeVar, Unpack, overload

from pydantic import BaseModel, ConfigDict, Field, ValidationError, create_model
from pydantic.errors import PydanticUndefinedAnnotation, PydanticUserError
from pydantic.fields import FieldInfo
from pydantic.json_schema import GenerateJsonSchema

from perdure.core.errors import ConfigurationError, InputRefused
from perdure.core.record import Json, explain
from perdure.tools.base import Tool, ToolContext, ToolOptions
from perdure.tools.docstrings import read_docstring
from perdure.tools.streaming import call_off_loop

P = ParamSpec("P")
R = TypeVar("R")


class FunctionTool(Tool, Generic[P, R]):
    """A function as a tool. Calling it still calls the function."""

    def __init__(
        self,
        function: Callable[P, R],
        name: str | None = None,
        description: str | None = None,
        **options: Unpack[ToolOptions],
    ) -> None:
        name = name or getattr(function, "__name__", repr(function))
        summary, notes = read_docstring(inspect.getdoc(function) or "")
        types = _parameter_types(name, function)
        self.function: Callable[..., R] = function
        self._context_names = [key for key in types if types[key] in _CONTEXT_TYPES]
        parameters = inspect.signature(function).parameters
        self._arguments, schema = _arguments_model(
            name,
            {
                key: _field(parameters[key], annotation, notes.get(key))
                for key, annotation in types.items()
                if key not in self._context_names
            },
        )
        super().__init__(name, description or summary, schema, **options)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return self.function(*args, **kwargs)

    def validate(self, input: Json) -> None:
        super().validate(input)
        self._convert(input)

    async def run(self, ctx: ToolContext, input: Json) -> Any:
        arguments = self._convert(input) | dict.fromkeys(self._context_names, ctx)
        return await call_off_loop(partial(self.function, **arguments))

    def _convert(self, input: Json) -> Json:
        try:
            values = self._arguments.model_validate(input)
        except ValidationError as error:
            raise InputRefused(explain(error)) from None
        return {key.removeprefix(_PREFIX): value for key, value in values}


@overload
def tool(function: Callable[P, R], /, **options: Unpack[ToolOptions]) -> FunctionTool[P, R]: ...
@overload
def tool(
    *, name: str | None = None, description: str | None = None, **options: Unpack[ToolOptions]
) -> Callable[[Callable[P, R]], FunctionTool[P, R]]: ...
def tool(function: Any = None, /, **options: Any) -> Any:
    """Make a tool of a typed function or generator, sync or async.

    The signature gives the schema and the docstring the descriptions. By default the tool asks a
    person first, runs alone, and runs at most once.
    """
    if function is None:
        return partial(FunctionTool, **options)
    if not callable(function):
        raise ConfigurationError(f"@tool got {function!r}. Give its options as keywords.")
    return FunctionTool(function, **options)


class _Untitled(GenerateJsonSchema):
    """Titles only repeat the names, and cost tokens."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def schema_of(model: type[BaseModel]) -> Json:
    schema = model.model_json_schema(schema_generator=_Untitled)
    if reference := schema.pop("$ref", None):  # a recursive model; providers want an object on top
        schema |= schema["$defs"][reference.rpartition("/")[2]]
    schema.pop("title", None)
    return schema


_CONTEXT_TYPES = (ToolContext, ToolContext | None)
# Lets parameters be called `json`, `copy` or `_id`, which pydantic keeps for itself.
_PREFIX = "arg_"


def _parameter_types(name: str, function: Callable[..., Any]) -> dict[str, Any]:
    try:
        signature = inspect.signature(function, eval_str=True)
    except (NameError, ValueError) as error:
        raise ConfigurationError(
            f"Tool {name!r}: its signature cannot be read ({error}). "
            "Define or import its types at the top of the module."
        ) from None
    for key, parameter in signature.parameters.items():
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise ConfigurationError(
                f"Tool {name!r}: the {parameter.kind.description} parameter {key!r} has no "
                "schema. Give it named parameters, or subclass Tool with a raw JSON Schema."
            )
        if parameter.annotation is parameter.empty:
            raise ConfigurationError(
                f"Tool {name!r}: parameter {key!r} has no type, so it has no schema. "
                f"Annotate it, as in `{key}: str`."
            )
    return {key: parameter.annotation for key, parameter in signature.parameters.items()}


def _field(parameter: inspect.Parameter, annotation: Any, note: str | None) -> tuple[Any, Any]:
    default = ... if parameter.default is parameter.empty else parameter.default
    if note:
        annotation = typing.Annotated[annotation, Field(description=note)]
    return annotation, default if isinstance(default, FieldInfo) else Field(default)


def _arguments_model(name: str, fields: dict[str, Any]) -> tuple[type[BaseModel], Json]:
    config = ConfigDict(extra="forbid", alias_generator=lambda key: key.removeprefix(_PREFIX))
    prefixed = {_PREFIX + key: field for key, field in fields.items()}
    try:
        model: type[BaseModel] = create_model("Arguments", __config__=config, **prefixed)
        return model, schema_of(model)
    except (PydanticUserError, PydanticUndefinedAnnotation):
        if len(fields) > 1:  # try each alone, to name the one at fault
            for key, field in fields.items():
                _arguments_model(name, {key: field})
        raise ConfigurationError(
            f"Tool {name!r}: the type of parameter {', '.join(map(repr, fields))} has no JSON "
            "Schema. Use JSON types, enums, dataclasses or pydantic models."
        ) from None
