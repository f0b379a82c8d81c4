"""The `jsonschema` library's validators, with exact numbers and with the patterns of ECMA-262."""

import re
from collections.abc import Callable, Iterator
from copy import deepcopy
from fractions import Fraction
from functools import cache, partial
from typing import Any

from jsonschema import Draft202012Validator, FormatChecker, ValidationError
from jsonschema.protocols import Validator
from jsonschema.validators import extend, validator_for
from referencing import Registry

from perdure.core.arguments import ExactFloat, decimal_of
from perdure.core.base_record import Json
from perdure.tools.validation.patterns import is_pattern, matches

_Errors = Iterator[ValidationError]
_HOLD_SCHEMAS = (
    *("additionalItems", "additionalProperties", "allOf", "anyOf", "contains", "else", "if"),
    *("items", "not", "oneOf", "prefixItems", "propertyNames", "then", "unevaluatedItems"),
    "unevaluatedProperties",
)
_NAME_SCHEMAS = (
    *("$defs", "definitions", "dependencies", "dependentSchemas"),
    *("patternProperties", "properties"),
)


class NullForDefault(Exception):
    """The `cause` of an error about a null in a property that has a default."""


def check_schema(schema: Json) -> None:
    """Raise `jsonschema.SchemaError` unless `schema` is one."""
    dialect = validator_for(schema, default=Draft202012Validator)
    formats = FormatChecker(())
    formats.checkers = dict(dialect.FORMAT_CHECKER.checkers)
    formats.checks("regex")(lambda pattern: not isinstance(pattern, str) or is_pattern(pattern))
    dialect.check_schema(schema, format_checker=formats)  # type: ignore[call-arg]


def compile_schema(schema: Json) -> Callable[[Any], _Errors]:
    """A function that gives the ways in which a value breaks `schema`."""
    dialect = _exact(validator_for(schema, default=Draft202012Validator))
    schema = deepcopy(schema)
    for inner in subschemas(schema):
        inner.pop("$schema", None)  # on meeting one, the library goes back to its own validator
    # With an empty registry, a `$ref` to a URL is never fetched.
    validator = partial(dialect, registry=Registry())
    if any("patternProperties" in inner for inner in subschemas(schema)):
        return lambda value: validator(_with_keys_matched(schema, value)).iter_errors(value)
    return validator(schema).iter_errors


def subschemas(schema: Any) -> Iterator[Json]:
    """A schema and all those within it, outermost first. The caller may change each in place."""
    if isinstance(schema, list):
        for item in schema:
            yield from subschemas(item)
    elif isinstance(schema, dict):
        yield schema
        for keyword, inner in list(schema.items()):
            if keyword in _HOLD_SCHEMAS:
                yield from subschemas(inner)
            elif keyword in _NAME_SCHEMAS and isinstance(inner, dict):
                yield from subschemas(list(inner.values()))


def is_multiple(number: float, step: float) -> bool:
    """Judged on the digits as written, since in binary 19.99 is no multiple of 0.01."""
    return Fraction(decimal_of(number)) % Fraction(decimal_of(step)) == 0


@cache
def _exact(dialect: type[Validator]) -> type[Validator]:
    def is_integer(checker: object, value: Any) -> bool:
        is_rounded = isinstance(value, ExactFloat) and not is_multiple(value, 1)
        return dialect.TYPE_CHECKER.is_type(value, "integer") and not is_rounded

    keywords = {
        "multipleOf": _multiple_of,
        "pattern": _pattern,
        "properties": partial(_properties, dialect.VALIDATORS["properties"]),
    }
    types = dialect.TYPE_CHECKER.redefine("integer", is_integer)
    extended: type[Validator] = extend(dialect, keywords, type_checker=types)  # type: ignore[no-untyped-call]
    return extended


def _multiple_of(validator: Validator, step: float, value: Any, schema: Json) -> _Errors:
    if validator.is_type(value, "number") and not is_multiple(value, step):
        yield ValidationError(f"{value!r} is not a multiple of {step}")


def _pattern(validator: Validator, pattern: str, value: Any, schema: Json) -> _Errors:
    if isinstance(value, str) and not matches(pattern, value):
        yield ValidationError(f"{value!r} does not match {pattern!r}")


def _properties(
    original: Callable[..., _Errors], validator: Validator, named: Json, value: Any, schema: Json
) -> _Errors:
    for error in original(validator, named, value, schema):
        if error.instance is None and len(error.path) == 1:
            inner = named[str(error.path[0])]
            if isinstance(inner, dict) and "default" in inner:
                error.cause = NullForDefault()
        yield error


def _with_keys_matched(schema: Json, value: Any) -> Json:
    """`schema`, with each of its `patternProperties` replaced by the keys that it matches.

    Three keywords depend on these patterns, and the library hands them straight to `re` in each.
    """
    keys, schema = set(_keys(value)), deepcopy(schema)
    for inner in subschemas(schema):
        if patterns := inner.get("patternProperties"):
            inner["patternProperties"] = {
                _MatchedKeys(pattern, number, keys): patterns[pattern]
                for number, pattern in enumerate(patterns)
            }
    return schema


class _MatchedKeys(str):
    """A pattern for `re` that lists the keys that another matches. Errors show that other."""

    _pattern: str

    def __new__(cls, pattern: str, number: int, keys: set[str]) -> "_MatchedKeys":
        listed = [re.escape(key) for key in keys if matches(pattern, key)] or ["(?!)"]
        # The number keeps two patterns apart even if they match the same keys.
        made = super().__new__(cls, rf"(?#{number})\A(?:{'|'.join(listed)})\Z")
        made._pattern = pattern
        return made

    def __repr__(self) -> str:
        return repr(self._pattern)


def _keys(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        yield from value
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _keys(item)
