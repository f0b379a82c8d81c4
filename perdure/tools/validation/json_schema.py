"""Checking values against a JSON Schema, and saying where they go wrong."""

from collections.abc import Callable, Iterable, Iterator
from itertools import groupby, islice
from typing import Any, Protocol

from jsonschema import SchemaError, ValidationError

from perdure.core.base_record import Json
from perdure.core.errors import ConfigurationError, InputRefused
from perdure.core.records.limits import Limits
from perdure.core.text import clip
from perdure.tools.validation.repairs import Edit, Location, repair_for
from perdure.tools.validation.schema_keywords import NullForDefault, check_schema, compile_schema
from perdure.tools.validation.time_limit import checkpoint, run_check

_Excuse = Callable[[ValidationError], object]


class Shape(Protocol):
    """What a JSON value must be like: a `JsonSchema`, or a `DeclaredType`."""

    schema: Json

    def check(self, value: Any) -> None:
        """Raise `InputRefused`, with a message for the model, if `value` does not fit."""

    def repairs(self, value: Any, limits: Limits) -> list[Edit]:
        """The edits that bring `value` closer to fitting, and lose nothing."""


class JsonSchema:
    def __init__(self, schema: Json) -> None:
        self.schema = schema
        self._errors = compile_schema(schema)

    @classmethod
    def checked(cls, schema: Json, owner: str) -> "JsonSchema":
        """Check and compile a schema that someone wrote, and may have got wrong."""
        try:
            check_schema(schema)
        except SchemaError as error:
            raise ConfigurationError(
                f"{owner}: its JSON Schema is invalid. Correct {error.json_path}: {error.message}"
            ) from None
        return cls(schema)

    def check(self, value: Any) -> None:
        if problems := self.problems(value):
            raise InputRefused(problems)

    def problems(self, value: Any) -> str:
        """The first few ways in which `value` breaks the schema; empty if it does not."""
        places = groupby(islice(self.violations(value), 50), lambda error: error.json_path)
        return "; ".join(
            f"{clip(path, 100)}: {_said(errors)}" for path, errors in islice(places, 5)
        )

    def repairs(self, value: Any, limits: Limits) -> list[Edit]:
        violations = self.violations(value, excuse=lambda error: repair_for(error, limits))
        return [edit for error in violations if (edit := repair_for(error, limits))]

    def violations(
        self, value: Any, excuse: _Excuse = lambda error: False
    ) -> Iterator[ValidationError]:
        """Each violation at its own place, even inside a union.

        Args:
            excuse: Says which violations do not count against a member of a union.
        """
        return _specific(self._errors(value), excuse)


async def schema_errors(schema: Json, value: Any, limits: Limits) -> list[tuple[Location, str]]:
    """Each place where a value breaks a tool's schema, and how. It is checked as a call is."""
    found = await run_check(lambda: list(JsonSchema(schema).violations(value)), limits)
    return [(tuple(error.absolute_path), error.message) for error in found]


def _specific(errors: Iterable[ValidationError], excuse: _Excuse) -> Iterator[ValidationError]:
    """Replace "is not valid under any of the given schemas" with what is wrong."""
    for error in errors:
        checkpoint()
        if not error.context or isinstance(error.cause, NullForDefault):
            yield error
        elif isinstance(error.instance, dict | list):
            yield from _closest_member(error, excuse)
        else:  # a scalar may have been meant for any member
            in_members = list(_specific(error.context, excuse))
            yield from list(filter(excuse, in_members)) or in_members


def _closest_member(union: ValidationError, excuse: _Excuse) -> list[ValidationError]:
    """The violations of the member that the value was most likely meant for."""
    depth = len(union.absolute_path)

    def distance(errors: list[ValidationError]) -> tuple[bool, bool, int]:
        left = [(e.validator, len(e.absolute_path) - depth) for e in errors if not excuse(e)]
        has_other_type = any(kind in left for kind in (("type", 0), ("const", 0), ("enum", 0)))
        has_other_tag = ("const", 1) in left
        return has_other_type, has_other_tag, len(left)

    by_member = groupby(union.context or (), lambda error: tuple(error.relative_schema_path)[:1])
    members = [list(_specific(errors, excuse)) for _, errors in by_member]
    closest = min(members, key=distance)
    return [error for errors in members for error in errors] if distance(closest)[0] else closest


def _said(errors: Iterable[ValidationError]) -> str:
    return ", and ".join(islice(dict.fromkeys(_shorten(error.message) for error in errors), 5))


def _shorten(message: str) -> str:
    # The message quotes the value first and gives the rule last.
    return message if len(message) <= 300 else f"{message[:100]}…{message[-200:]}"
