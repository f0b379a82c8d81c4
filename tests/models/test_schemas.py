"""Each provider gets a tool's schema in a form that it takes. The server rejects the others."""

import copy
import json

import pytest
from jsonschema import Draft202012Validator

from perdure.models import ToolSchema
from perdure.models.formatting.tool_schemas import portable_schema, simple_schema
from tests.models.support import ask

NUMBER, TEXT = {"type": "number"}, {"type": "string"}
PAIR = {"type": "array", "prefixItems": [NUMBER, TEXT], "minItems": 2, "maxItems": 2}
NAME = {"type": "string", "pattern": r"^\p{L}+$"}


def holding(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


BY_ID = holding(kind={"const": "id"}, id=NUMBER)
BY_NAME = holding(kind={"const": "name"}, name=TEXT)
TREE = holding(children={"type": "array", "items": {"$ref": "#/$defs/Tree"}})
# Each with inputs that it allows.
SCHEMAS = {
    "empty": ({}, [{}, {"a": 1}]),
    "anyOf": ({"anyOf": [BY_ID, BY_NAME]}, [{"kind": "id", "id": 1}, {"kind": "name", "name": ""}]),
    "oneOf references": (
        {"oneOf": [{"$ref": "#/$defs/A"}, {"$ref": "#/$defs/B"}]}
        | {"$defs": {"A": BY_ID, "B": TREE, "Tree": TREE}},
        [{"kind": "id", "id": 1}, {"children": [{"children": []}]}],
    ),
    "allOf": ({"allOf": [holding(a=NUMBER), holding(b=PAIR)]}, [{"a": 1, "b": [1, "x"]}]),
    "one of two is required": (
        {
            "properties": {"a": TEXT, "b": TEXT},
            "anyOf": [{"required": ["a"]}, {"required": ["b"]}],
        },
        [{"a": ""}, {"b": ""}],
    ),
    "a reference": ({"$ref": "#/$defs/Tree", "$defs": {"Tree": TREE}}, [{"children": []}]),
    "tuple": (holding(pair=PAIR), [{"pair": [1, "x"]}]),
    "open tuple": (holding(a={"type": "array", "prefixItems": [NUMBER]}), [{"a": [1, None]}]),
    "draft 7 tuple": (holding(a={"type": "array", "items": [NUMBER, TEXT]}), [{"a": [1, "x"]}]),
    "no items": (holding(a={"type": ["array", "null"]}), [{"a": [1, "x"]}, {"a": None}]),
    "deep": (
        holding(a={"additionalProperties": {"anyOf": [{"type": "array"}, PAIR, True]}}),
        [{"a": {"b": [1]}}],
    ),
    "a property called items": (holding(items=PAIR, anyOf=TEXT), [{"items": [1, ""], "anyOf": ""}]),
    "unicode pattern": (holding(a={"type": "array", "items": NAME}), [{"a": ["Åse"]}]),
    "unicode keys": (
        {"patternProperties": {r"^\p{Lu}": NUMBER}, "additionalProperties": False},
        [{"Å": 1}],
    ),
}


async def test_every_schema_is_taken_and_left_as_it_was(server, make, api):
    schemas = [schema for schema, _ in SCHEMAS.values()]
    originals = copy.deepcopy(schemas)
    server.add("Ok")
    await ask(make(api), tools=[ToolSchema(f"t{n}", "", s) for n, s in enumerate(schemas)])
    assert len(server.requests[0].tools) == len(schemas)
    assert schemas == originals


@pytest.mark.parametrize("name", SCHEMAS)
def test_a_form_allows_all_that_the_original_does(name):
    schema, inputs = SCHEMAS[name]
    portable, simple = portable_schema(schema, unicode_patterns=False), simple_schema(schema)
    for form in (portable, simple):
        Draft202012Validator.check_schema(form)
    for input in inputs:
        Draft202012Validator(portable).validate(input)
        assert Draft202012Validator(simple).is_valid(input) == (None not in input.values())


def test_what_a_form_cannot_say_in_keywords_it_describes():
    union = portable_schema({"anyOf": [BY_ID, BY_NAME]}, unicode_patterns=False)
    assert (list(union["properties"]), union["required"]) == (["kind", "id", "name"], ["kind"])
    assert '"required":["kind","id"]' in union["description"]
    pair, name = portable_schema(holding(a=PAIR, b=NAME), unicode_patterns=False)[
        "properties"
    ].values()
    assert pair["items"] == {"anyOf": [NUMBER, TEXT]}
    assert pair["description"] == 'In order: [{"type":"number"},{"type":"string"}].'
    assert name == TEXT | {"description": r"It must match the regular expression ^\p{L}+$"}


async def test_a_schema_that_a_provider_takes_is_sent_as_it_is(server, make, api):
    rich = holding(
        a={"anyOf": [TEXT | {"pattern": r"^\d+$"}, {"type": "null"}], "default": {"type": "array"}},
        b=NAME if api == "anthropic" else TEXT,
    )
    server.add("Ok")
    await ask(make(api), tools=[ToolSchema("t", "", rich)])
    assert json.dumps(rich) in json.dumps(server.requests[0].body["tools"])
