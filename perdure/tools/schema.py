"""Checking inputs against JSON Schemas."""

from itertools import islice

from jsonschema import Draft202012Validator, SchemaError
from jsonschema.protocols import Validator
from jsonschema.validators import validator_for
from referencing import Registry

from perdure.core.errors import ConfigurationError
from perdure.core.record import Json
from perdure.core.text import clip


def compile_schema(tool_name: str, schema: Json) -> Validator:
    if not isinstance(schema, dict) or schema.get("type", "object") != "object":
        raise ConfigurationError(
            f'Tool {tool_name!r}: its input must be an object. Give a schema of "type": "object".'
        )
    dialect = validator_for(schema, default=Draft202012Validator)
    try:
        dialect.check_schema(schema)
    except SchemaError as error:
        raise ConfigurationError(
            f"Tool {tool_name!r}: its JSON Schema is invalid. "
            f"Correct {error.json_path}: {error.message}"
        ) from None
    # With an empty registry, a `$ref` to a URL is never fetched.
    return dialect(schema, registry=Registry())


def violations(validator: Validator, input: Json) -> str:
    """The first few ways in which `input` breaks the schema; empty if it does not."""
    errors = islice(validator.iter_errors(input), 5)
    return "; ".join(f"{clip(e.json_path, 100)}: {_shorten(e.message)}" for e in errors)


def _shorten(message: str) -> str:
    # The message quotes the value first and gives the rule last.
    return message if len(message) <= 300 else f"{message[:100]}…{message[-200:]}"
