"""A Python type as the shape of a JSON value."""

from collections.abc import Mapping
from contextlib import suppress
from copy import deepcopy
from functools import cached_property
from typing import Any

from pydantic import ConfigDict, TypeAdapter, ValidationError
from pydantic_core import SchemaError

from perdure.core.base_record import explain
from perdure.core.errors import InputRefused
from perdure.core.records.limits import Limits
from perdure.core.turns.arguments import ExactFloat, has_exact_numbers
from perdure.tools.validation.json_schema import JsonSchema
from perdure.tools.validation.repairs import Edit, Location, edited
from perdure.tools.validation.schema_generation import ACCEPTS_MORE, DECIMAL, ForChecking, ForModel
from perdure.tools.validation.schema_keywords import subschemas
from perdure.tools.validation.type_conversion import Converter, Node, refused_coercion
from perdure.tools.validation.typed_dicts import admit_typed_dicts


class DeclaredType:
    """A value must fit both the type and its JSON Schema, except where the type accepts more.

    The schema has a say because an author can add rules to it that pydantic does not enforce.

    Args:
        namespace: The names that the type's forward references may use.

    Raises:
        PydanticUndefinedAnnotation: If a forward reference leads nowhere.
        PydanticUserError: If the type has no JSON Schema.
    """

    def __init__(self, annotation: Any, namespace: Mapping[str, Any] | None = None) -> None:
        self._root = _core_schema(annotation, namespace or {})
        generator = ForModel()
        self.schema = generator.schema_of(self._root)
        self._shown = JsonSchema(self.schema)
        self._converter = Converter(self._root, generator.hidden)

    def check(self, value: Any) -> None:
        if problems := self._shown.problems(value):
            self._binding.check(value)
        try:
            try:
                self._converter.convert(value)
            except ValidationError as error:
                # An author who shows an integer as a string has asked for that coercion.
                if problems or not refused_coercion(error):
                    raise
                self._converter.convert(value, coerce=True)
        except ValidationError as error:
            raise InputRefused(explain(error)) from None
        except Exception:
            if problems:  # a validator has met a form that it was not written for
                raise InputRefused(problems) from None
            raise

    def convert(self, value: Any) -> Any:
        """The Python value of one that passed `check`, and that code may have changed since."""
        with suppress(ValidationError):
            return self._converter.convert(value, may_set_hidden=True)
        try:
            return self._converter.convert(value, coerce=True, may_set_hidden=True)
        except ValidationError as error:
            raise InputRefused(explain(error)) from None

    def repairs(self, value: Any, limits: Limits) -> list[Edit]:
        """Repair only what is refused, since "10" may mean 16 to the author's validator."""
        refused = {tuple(error.absolute_path) for error in self._binding.violations(value)}
        try:
            self._converter.convert(value)
        except ValidationError as error:
            refused |= {_location(value, problem["loc"]) for problem in error.errors()}
        except Exception:  # a validator has failed, and nothing says at which place
            pass
        return [edit for edit in self._marked.repairs(value, limits) if edit.location in refused]

    def storable(self, value: Any) -> Any:
        """`value` with its long decimals as strings, which no JSON library on their way rounds."""
        if not has_exact_numbers(value):
            return value

        def is_decimal(error: Any) -> bool:
            return isinstance(error.schema, dict) and DECIMAL in error.schema

        edits = [
            Edit(tuple(error.absolute_path), str(error.instance))
            for error in self._marked.violations(value, excuse=is_decimal)
            if is_decimal(error) and isinstance(error.instance, ExactFloat)
        ]
        try:
            self.check(stored := edited(value, edits))
        except Exception:  # the author's validator takes only numbers
            return value
        return stored

    @cached_property
    def _marked(self) -> JsonSchema:
        return JsonSchema(ForChecking().schema_of(self._root))

    @cached_property
    def _binding(self) -> JsonSchema:
        """The schema, less the places where only the type can judge."""
        schema = deepcopy(self._marked.schema)
        for inner in subschemas(schema):
            if ACCEPTS_MORE in inner:
                for keyword in inner.keys() - {"$defs"}:
                    del inner[keyword]
            elif "oneOf" in inner:  # members that now accept anything must not exclude each other
                inner["anyOf"] = inner.pop("oneOf")
        return JsonSchema(schema)


def _core_schema(annotation: Any, namespace: Mapping[str, Any]) -> Node:
    admit_typed_dicts(annotation, namespace)
    # Inside a list, because an adapter takes no config for a class that may have its own.
    adapter: TypeAdapter[Any] = TypeAdapter(list[annotation], config=ConfigDict(defer_build=True))
    # Its validator is not used, and cannot be built if a pattern is not in pydantic's dialect.
    with suppress(SchemaError):
        adapter.rebuild(_types_namespace=dict(namespace))
    root: Node = dict(adapter.core_schema)
    if root["type"] == "definitions":
        return root | {"schema": root["schema"]["items_schema"]}
    return dict(root["items_schema"])


def _location(value: Any, steps: Location) -> Location:
    """The place of one of pydantic's errors, whose steps also name the members of unions."""
    location = []
    for step in steps:
        keys = range(len(value)) if isinstance(value, list) else value
        if isinstance(value, dict | list) and step in keys:
            location.append(step)
            value = value[step]  # type: ignore[index]
    return tuple(location)
