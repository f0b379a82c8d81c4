"""A form for editing a call's input, made from its tool's schema, and reading that form back."""

import asyncio
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from perdure import InputRefused, Json, Limits
from perdure.extending import clip, dump_json, parse_json, schema_errors
from perdure.gateway.console.formats import words
from perdure.gateway.console.text import has_unseen

Kind = Literal["text", "number", "choice", "json"]
Errors = dict[str, str]
"""Messages, by a field's name. What belongs to no field is under the empty name."""


@dataclass(frozen=True, kw_only=True)
class Field:
    name: str
    """The field's name in the form, which cannot take every key."""
    key: str
    label: str
    hint: str
    kind: Kind
    is_required: bool
    text: str
    """What the field holds at first: a `text` as it is, and any other kind as JSON."""
    choices: Mapping[str, str]
    """Labels, by JSON."""


def fields_of(schema: Json, input: Json) -> list[Field]:
    """A field for each property of the schema, and for each further key of the input."""
    described = schema.get("properties", {})
    fields = []
    for number, key in enumerate(described | input):
        own = _resolved(described.get(key), schema)
        choices = _choices(own)
        kind = _kind(input[key], choices) if key in input else _kind_of_blank(own, choices)
        text = "" if key not in input else input[key] if kind == "text" else _as_json(input[key])
        field = Field(
            name=f"field{number}",
            key=key,
            label=words(key),
            hint=str(own.get("description", "")),
            kind=kind,
            is_required=key in schema.get("required", ()),
            text=text,
            choices=choices,
        )
        fields.append(field)
    return fields


async def read_form(
    schema: Json, input: Json, typed: Mapping[str, str], limits: Limits
) -> tuple[Json, Errors]:
    """The edited input, and what is wrong with it. A field that was not changed keeps its value."""
    fields, edited, errors = fields_of(schema, input), dict(input), {}
    for field in fields:
        if (text := typed.get(field.name, field.text)) == field.text:
            continue
        if not text and not field.is_required:
            del edited[field.key]
        elif not text and field.kind != "text":
            errors[field.name] = "This is required."
        elif field.kind == "text":
            edited[field.key] = text
        else:
            try:
                edited[field.key] = await asyncio.to_thread(parse_json, text, limits)
            except InputRefused as error:
                errors[field.name] = "Enter a number." if field.kind == "number" else str(error)
    names = {field.key: field.name for field in fields}
    for place, message in await schema_errors(schema, edited, limits):
        key, *inner = place or [""]
        where = f"At {'.'.join(map(str, inner))}: " if inner else ""
        errors.setdefault(names.get(str(key), ""), clip(f"{where}{message}.", 500))
    return edited, errors


def _resolved(own: Any, schema: Json) -> Json:
    """A property's schema, seen through an optional's union and a reference to a definition."""
    if not isinstance(own, dict):
        return {}
    members = [one for one in own.get("anyOf", ()) if one != {"type": "null"}]
    if len(members) == 1 and isinstance(members[0], dict):
        own = members[0] | own
    defined = schema.get("$defs", {}).get(str(own.get("$ref")).removeprefix("#/$defs/"))
    return dict(defined | own if isinstance(defined, dict) else own)


def _choices(own: Json) -> dict[str, str]:
    if own.get("type") == "boolean":
        return {"true": "Yes", "false": "No"}
    values = own.get("enum", ())
    return {_as_json(one): one if isinstance(one, str) else _as_json(one) for one in values}


def _kind(value: Any, choices: Mapping[str, str]) -> Kind:
    if _as_json(value) in choices:
        return "choice"
    if isinstance(value, str):
        # In a text box nobody would see such characters, and the browser would change some.
        return "json" if has_unseen(value) else "text"
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    return "number" if is_number else "json"


def _kind_of_blank(own: Json, choices: Mapping[str, str]) -> Kind:
    kinds: dict[str, Kind] = {"string": "text", "number": "number", "integer": "number"}
    return "choice" if choices else kinds.get(str(own.get("type")), "json")


def _as_json(value: Any) -> str:
    text = dump_json(value)
    if not has_unseen(text):
        return text
    return "".join(json.dumps(one)[1:-1] if has_unseen(one) else one for one in text)
