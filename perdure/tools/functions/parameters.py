"""A function's parameters: which the model fills, with what, and how they are passed."""

import re
from collections.abc import Callable
from functools import partial
from inspect import Parameter
from typing import Annotated, Any

from pydantic import ConfigDict, Field, with_config
from pydantic.errors import PydanticUndefinedAnnotation, PydanticUserError
from pydantic.fields import FieldInfo
from pydantic.json_schema import SkipJsonSchema
from pydantic_core import SchemaError
from typing_extensions import TypedDict

from perdure.core.base_record import Json
from perdure.core.errors import ConfigurationError
from perdure.tools.base import ToolContext
from perdure.tools.functions.annotations import description_in, members_of, metadata_of, resolve
from perdure.tools.functions.callables import VARIADIC
from perdure.tools.validation.declared_type import DeclaredType

_TYPED_CONTEXT = re.compile(r"""['"]?(\w+\.)*ToolContext\[""")


class Parameters:
    """Raises `NameError` if a type is not defined, and `ConfigurationError` if it will not do.

    Args:
        notes: What the docstring says of each parameter.
        names: The names that the parameters' forward references may use.
        local_names: The names that classes within their types may use, besides their modules'.
    """

    def __init__(
        self,
        tool_name: str,
        parameters: tuple[Parameter, ...],
        notes: dict[str, str],
        names: dict[str, Any],
        local_names: dict[str, Any],
    ) -> None:
        self._tool_name, self._parameters = tool_name, parameters
        self._contexts: list[str] = []
        self.hidden: dict[str, FieldInfo] = {}
        """The parameters that are marked `SkipJsonSchema`."""
        self.unused_notes: list[str] = []
        """The parameters that have a description of their own, and another in the docstring."""
        names = {"ToolContext": ToolContext} | names  # it may be imported only for type checkers
        fields = {}
        for parameter in parameters:
            name, annotation = parameter.name, self._annotation(parameter, names)
            if members_of(annotation) - {type(None)} == {ToolContext}:
                self._contexts.append(name)
            elif any(isinstance(item, SkipJsonSchema) for item in metadata_of(annotation)):  # type: ignore[misc]
                self.hidden[name] = self._hidden_field(parameter, annotation)
            else:
                fields[name] = self._field(parameter, annotation, notes.get(name, ""))
        self.shape = self._declare(fields, local_names)

    def bind(self, function: Callable[..., Any], ctx: ToolContext, input: Json) -> partial[Any]:
        # The model's input never names a hidden parameter, but middleware may have added one.
        values = self.shape.convert({k: v for k, v in input.items() if k not in self.hidden})
        for name, field in self.hidden.items():
            values[name] = input[name] if name in input else _default(field)
        values |= dict.fromkeys(self._contexts, ctx)
        positional = [values.pop(p.name) for p in self._parameters if p.kind is p.POSITIONAL_ONLY]
        return partial(function, *positional, **values)

    def _annotation(self, parameter: Parameter, names: dict[str, Any]) -> Any:
        # The type of the deps is for type checkers, and may be imported only for them.
        if _TYPED_CONTEXT.match(str(parameter.annotation)):
            return ToolContext
        try:
            return resolve(parameter.annotation, names)
        except (AttributeError, SyntaxError, TypeError) as error:
            raise ConfigurationError(
                f"Tool {self._tool_name!r}: the annotation of parameter {parameter.name!r} is not "
                f"a type ({error}). Correct it, and put any description in the docstring."
            ) from None

    def _field(self, parameter: Parameter, annotation: Any, note: str) -> Any:
        if parameter.default is not parameter.empty:
            annotation = Annotated[annotation, _as_field(parameter.default)]
        own = FieldInfo.from_annotation(annotation).description or description_in(annotation)
        if own and note and note not in own:
            self.unused_notes.append(parameter.name)
        return Annotated[annotation, Field(description=own or note)] if own or note else annotation

    def _hidden_field(self, parameter: Parameter, annotation: Any) -> FieldInfo:
        has_default = parameter.default is not parameter.empty
        field = (
            _as_field(parameter.default) if has_default else FieldInfo.from_annotation(annotation)
        )
        if field.is_required():
            raise ConfigurationError(
                f"Tool {self._tool_name!r}: parameter {parameter.name!r} is hidden from the model, "
                "so nothing fills it. Give it a default, or bind it with functools.partial."
            )
        return field

    def _declare(self, fields: dict[str, Any], names: dict[str, Any]) -> DeclaredType:
        arguments = TypedDict("Arguments", fields)  # type: ignore[misc]
        try:
            return DeclaredType(with_config(ConfigDict(extra="forbid"))(arguments), names)
        except PydanticUndefinedAnnotation as error:
            raise NameError(error.message, name=error.name) from None
        except (PydanticUserError, SchemaError):
            if len(fields) > 1:  # try each alone, to name the one at fault
                for key, field in fields.items():
                    self._declare({key: field}, names)
            raise ConfigurationError(
                f"Tool {self._tool_name!r}: the type of parameter {', '.join(map(repr, fields))} "
                "has no JSON Schema. Use JSON types, enums, dataclasses or pydantic models, or "
                "bind the parameter with functools.partial."
            ) from None


def check_parameters(tool_name: str, parameters: tuple[Parameter, ...]) -> None:
    """Refuse what is wrong whatever the annotations turn out to mean."""
    for parameter in parameters:
        if parameter.kind in VARIADIC:
            raise ConfigurationError(
                f"Tool {tool_name!r}: the {parameter.kind.description} parameter "
                f"{parameter.name!r} has no schema. Give it named parameters, or subclass Tool "
                "with a raw JSON Schema. If a decorator hides them, give it functools.wraps."
            )
        if parameter.annotation is parameter.empty:
            raise ConfigurationError(
                f"Tool {tool_name!r}: parameter {parameter.name!r} has no type, so it has no "
                f"schema. Annotate it, as in `{parameter.name}: str`."
            )


def _as_field(default: Any) -> Any:
    return default if isinstance(default, FieldInfo) else Field(default)


def _default(field: FieldInfo) -> Any:
    """The author's own object, which pydantic would copy: it may be a client or a cache."""
    return field.get_default(call_default_factory=True) if field.default_factory else field.default
