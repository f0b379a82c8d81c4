"""Tools' JSON Schemas, in forms that providers take.

A form may allow more than the original, and what it cannot say in keywords it says in a
description. Input is validated against the original, so no call is the worse for that.
"""

import json
import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from perdure.core.base_record import Json
from perdure.models.formatting.sanitising import clean_json

_HOLD_A_SCHEMA = {
    *("items", "additionalItems", "unevaluatedItems", "contains", "not", "if", "then", "else"),
    *("additionalProperties", "unevaluatedProperties", "propertyNames"),
}
_HOLD_A_LIST = ("allOf", "anyOf", "oneOf", "prefixItems")
_HOLD_A_MAP = {"properties", "patternProperties", "dependentSchemas", "$defs", "definitions"}
_REFUSED_AT_THE_ROOT = ("$ref", "allOf", "anyOf", "oneOf", "not", "enum", "const")
_KNOWN_TO_ALL = {
    *("type", "properties", "required", "items", "enum", "additionalProperties"),
    *("description", "title", "default"),
}
_UNICODE_PROPERTY = re.compile(r"\\[pP]\{")
# References may form a cycle, so they are followed only this deep.
_DEEPEST_REFERENCE = 3


def portable_schema(schema: Json, *, unicode_patterns: bool) -> Json:
    """The form that is sent unless a provider has refused it. The result is shared.

    Args:
        unicode_patterns: Whether the provider takes a pattern such as `\\p{L}`.
    """
    return _portable(json.dumps(schema), unicode_patterns)


def simple_schema(schema: Json) -> Json:
    """Only names, descriptions and single types other than null, which every server takes."""
    root = _with_object_root(schema)
    return _simple(root, schema, depth=0) | {"type": "object"}


def is_plain(schema: Any) -> bool:
    """Whether a schema uses so few keywords that it is unlikely to be why a request is refused."""
    if not isinstance(schema, dict):
        return True
    if not schema.keys() <= _KNOWN_TO_ALL:
        return False
    unnamed = (schema.get("items"), schema.get("additionalProperties"))
    return all(map(is_plain, (*schema.get("properties", {}).values(), *unnamed)))


@lru_cache(maxsize=2048)
def _portable(encoded: str, unicode_patterns: bool) -> Json:
    def mend(node: Any) -> Any:
        if not isinstance(node, dict):
            return node
        node = _map_subschemas(_with_items(node), mend)
        return node if unicode_patterns else _without_unicode_patterns(node)

    form: Json = mend(_with_object_root(clean_json(json.loads(encoded))))
    return form


def _with_object_root(schema: Json) -> Json:
    """An object with the properties of all its alternatives, in place of the alternatives."""
    root = {key: value for key, value in schema.items() if key not in _REFUSED_AT_THE_ROOT}
    properties, required = _members(schema, schema, depth=0)
    root |= {"type": "object", "properties": properties}
    if required:
        root["required"] = required
    rest = {key: schema[key] for key in _REFUSED_AT_THE_ROOT if key in schema}
    return _described(root, f"It must also match {_encode(rest)}.") if rest else root


def _members(schema: Any, root: Json, depth: int) -> tuple[Json, list[str]]:
    """The properties that an object of this schema may have, and those that it must have."""
    if not isinstance(schema, dict) or depth > _DEEPEST_REFERENCE:
        return {}, []
    properties, required = dict(schema.get("properties", {})), _required(schema)
    for part in (_target(schema, root), *schema.get("allOf", ())):
        its_properties, its_required = _members(part, root, depth + 1)
        properties, required = its_properties | properties, required + its_required
    for keyword in ("anyOf", "oneOf"):
        branches = [_members(branch, root, depth + 1) for branch in schema.get(keyword, ())]
        forms: dict[str, list[Any]] = {}
        for its_properties, its_required in branches:
            for name, form in its_properties.items():
                forms.setdefault(name, []).append(form)
            required += [name for name in its_required if all(name in r for _, r in branches)]
        for name, alternatives in forms.items():
            properties.setdefault(name, _any_of(alternatives))
    return properties, list(dict.fromkeys(required))


def _with_items(node: Json) -> Json:
    """An array with one schema for all its items."""
    items, kind = node.get("items"), node.get("type")
    places = items if isinstance(items, list) else node.get("prefixItems")
    if places:
        rest = node.get("additionalItems") if places is items else items
        is_closed = rest is False or node.get("maxItems", len(places) + 1) <= len(places)
        alternatives = places if is_closed else [*places, rest or {}]
        node = {k: v for k, v in node.items() if k not in ("prefixItems", "additionalItems")}
        return _described(node | {"items": _any_of(alternatives)}, f"In order: {_encode(places)}.")
    is_array = "array" in (kind if isinstance(kind, list) else [kind])
    return node | {"items": {}} if is_array and not isinstance(items, dict) else node


def _without_unicode_patterns(node: Json) -> Json:
    if _UNICODE_PROPERTY.search(str(node.get("pattern", ""))):
        node = _described(node, f"It must match the regular expression {node['pattern']}")
        del node["pattern"]
    if any(map(_UNICODE_PROPERTY.search, by_pattern := node.get("patternProperties", {}))):
        dropped = ("patternProperties", "additionalProperties")
        node = {key: value for key, value in node.items() if key not in dropped}
        node = _described(node, f"Its properties, by regular expression: {_encode(by_pattern)}.")
    return node


def _simple(node: Any, root: Json, depth: int) -> Json:
    if not isinstance(node, dict):
        return {}
    simple: Json = {}
    branches = [b for key in ("allOf", "anyOf", "oneOf") for b in node.get(key, ())]
    branches = [branch for branch in branches if branch != {"type": "null"}]
    if len(branches) == 1:
        simple = _simple(branches[0], root, depth)
    elif depth < _DEEPEST_REFERENCE:
        simple = _simple(_target(node, root), root, depth + 1)
    kind = node.get("type", [])
    if len(kinds := set(kind if isinstance(kind, list) else [kind]) - {"null"}) == 1:
        simple["type"] = kinds.pop()
    if "description" in node:
        simple["description"] = node["description"]
    if "properties" in node:
        properties = node["properties"]
        simple["properties"] = {name: _simple(properties[name], root, depth) for name in properties}
        if required := [name for name in _required(node) if name in properties]:
            simple["required"] = required
    if simple.get("type") == "array" and "items" not in simple:
        simple["items"] = _simple(_with_items(node).get("items"), root, depth)
    return simple


def _map_subschemas(node: Json, change: Callable[[Any], Any]) -> Json:
    """Only keywords are followed, so a property or a default that looks like one is left alone."""
    mapped = dict(node)
    for keyword, value in node.items():
        if keyword in _HOLD_A_SCHEMA:
            mapped[keyword] = change(value)
        elif keyword in _HOLD_A_LIST and isinstance(value, list):
            mapped[keyword] = [change(inner) for inner in value]
        elif keyword in _HOLD_A_MAP and isinstance(value, dict):
            mapped[keyword] = {name: change(inner) for name, inner in value.items()}
    return mapped


def _target(node: Json, root: Json) -> Any:
    """What a node refers to, if that is one of the root's definitions."""
    match str(node.get("$ref")).split("/"):
        case ["#", "$defs" | "definitions" as section, name]:
            return root.get(section, {}).get(name)
    return None


def _required(node: Json) -> list[str]:
    required = node.get("required")
    return list(required) if isinstance(required, list) else []  # draft 3 has a boolean here


def _any_of(alternatives: list[Any]) -> Any:
    distinct = list({_encode(one): one for one in alternatives}.values())
    if {} in distinct or True in distinct:
        return {}
    return distinct[0] if len(distinct) == 1 else {"anyOf": distinct}


def _described(node: Json, sentence: str) -> Json:
    return node | {"description": f"{node.get('description', '')} {sentence}".lstrip()}


def _encode(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))
