"""The JSON Schemas of a declared type: one for the model, and one with notes for checking."""

import json
import re
from contextlib import suppress
from typing import Any, get_type_hints

from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import PydanticOmit

from perdure.core.base_record import Json
from perdure.tools.functions.annotations import description_in
from perdure.tools.validation.schema_keywords import subschemas
from perdure.tools.validation.type_conversion import Node, fields_of

ACCEPTS_MORE = "x-accepts-more"
"""Marks a place where the type accepts forms that its JSON Schema does not show."""
DECIMAL = "x-decimal"
_CLASSES = ("model", "dataclass", "typed-dict")
_MASKED = "**********"


class ForModel(GenerateJsonSchema):
    """All that the author wrote for the model, and nothing that the author hid."""

    ignored_warning_kinds = {"skipped-choice", "non-serializable-default"}  # noqa: RUF012

    def __init__(self) -> None:
        super().__init__()
        self.hidden: dict[int, Node] = {}
        """The fields that are left out, by their `id`."""
        self._hidden_names: set[str] = set()

    def schema_of(self, root: Any) -> Json:
        schema = self.generate(root)
        if reference := schema.pop("$ref", None):  # a recursive type; providers want it on top
            schema = schema["$defs"][reference.rpartition("/")[2]] | schema
        schema.pop("title", None)
        return schema

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False  # titles only repeat the names, and cost tokens

    def generate_inner(self, schema: Any) -> Json:
        try:
            generated = super().generate_inner(schema)
        except PydanticOmit:
            if schema["type"].endswith("-field"):
                self.hidden[id(schema)] = schema
            raise
        if schema["type"] in _CLASSES:
            fields = fields_of(schema)
            for name in (name for name, field in fields.items() if id(field) in self.hidden):
                self._hidden_names |= {name, fields[name].get("serialization_alias", name)}
            _describe_fields(schema, self.resolve_ref_schema(generated).get("properties", {}))
        return generated

    def default_schema(self, schema: Any) -> Json:
        generated = super().default_schema(schema)
        default = json.dumps(generated.get("default"))
        is_secret = any(inner.get("writeOnly") for inner in subschemas(generated))
        holds_hidden = any(f"{json.dumps(name)}:" in default for name in self._hidden_names)
        if (is_secret and default != "null") or _MASKED in default or holds_hidden:
            generated.pop("default", None)
        return generated


class ForChecking(ForModel):
    """The model's schema, with marks for what only the type knows."""

    def generate_inner(self, schema: Any) -> Json:
        generated = super().generate_inner(schema)
        if _accepts_more(schema):
            (self.resolve_ref_schema(generated) if "ref" in schema else generated)[ACCEPTS_MORE] = 1
        return generated

    def default_schema(self, schema: Any) -> Json:
        return {"default": None} | super().default_schema(schema)  # even a factory's or a secret

    def decimal_schema(self, schema: Any) -> Json:
        """A number here is a violation, which is how its place is found."""
        return {"type": "string", DECIMAL: True}


def _accepts_more(node: Node) -> bool:
    config = node.get("config", {})
    match node["type"]:
        case "function-before" | "function-wrap" | "function-plain" | "decimal":
            return True
        case "enum":
            return str(node["cls"]._missing_.__qualname__) != "Enum._missing_"
        case "str":  # a compiled pattern has flags, which JSON Schema cannot give
            return bool(node.get("strip_whitespace")) or isinstance(node.get("pattern"), re.Pattern)
        case "model" | "dataclass" | "typed-dict":
            aliases = [field.get("validation_alias") for field in fields_of(node).values()]
            has_other_keys = any(isinstance(alias, list) for alias in aliases) or (
                any(aliases) and config.get("validate_by_name")
            )
            return bool(
                has_other_keys or node.get("custom_init") or config.get("str_strip_whitespace")
            )
    return False


def _describe_fields(node: Node, properties: Json) -> None:
    """Pydantic ignores the text in `Annotated[str, "text"]`."""
    hints: dict[str, Any] = {}
    with suppress(NameError, TypeError):  # the class refers to names that only pydantic was given
        hints = get_type_hints(node.get("cls"), include_extras=True)
    for name, field in fields_of(node).items():
        alias = field.get("validation_alias")
        described = properties.get(alias if isinstance(alias, str) else name)
        if isinstance(described, dict) and (text := description_in(hints.get(name))):
            described.setdefault("description", text)
