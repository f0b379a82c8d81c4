"""Turning JSON values into Python values of a declared type, exactly.

Neither of pydantic's modes does that. The strict one refuses an ISO date once any validator has
touched the input, and the lax one takes `true` for 1 and "yes" for `True`. So conversion runs in
lax mode, on a copy of the type's core schema with a guard before each scalar. A guard objects only
to a value that the model sent. What the author's own validator made of it is the author's affair.
"""

import re
from collections.abc import Callable, Collection, Iterator
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple

from pydantic_core import (
    PydanticCustomError,
    SchemaError,
    SchemaValidator,
    ValidationError,
    core_schema,
)

from perdure.core.turns.arguments import decimal_of, with_plain_floats
from perdure.tools.validation.patterns import matches
from perdure.tools.validation.schema_keywords import is_multiple
from perdure.tools.validation.time_limit import checkpoint, passing_checkpoint

Node = dict[str, Any]
"""One level of a pydantic core schema."""

_COERCION = "coercion"
_TEMPORAL = ("string", (bool, int, float))
# For each kind of node: its JSON type, and the other types that lax mode would coerce to it.
_SCALARS: dict[str, tuple[str, tuple[type, ...]]] = {
    "bool": ("boolean", (int, float, str)),
    "int": ("integer", (bool, str)),
    "float": ("number", (bool, str)),
    "fraction": ("number", (bool,)),
    **dict.fromkeys(("date", "datetime", "time", "timedelta"), _TEMPORAL),
}
_CHILDREN = (
    *("schema", "items_schema", "values_schema", "extras_schema", "lax_schema", "python_schema"),
    *("strict_schema", "json_schema", "choices", "steps", "fields", "definitions"),
)
_FLAGS = {"a": re.ASCII, "i": re.IGNORECASE, "m": re.MULTILINE, "s": re.DOTALL, "x": re.VERBOSE}


class _Input(NamedTuple):
    sent: frozenset[tuple[type, Any]]
    """The scalars that the guards object to."""
    may_set_hidden: bool


_input: ContextVar[_Input] = ContextVar("input")
# The items of an `Iterable` are converted only as the tool reads them, after `convert` has ended.
_UNGUARDED = _Input(frozenset(), may_set_hidden=True)


class Converter:
    def __init__(self, root: Node, hidden: Collection[int]) -> None:
        """`hidden` has the `id` of each field that the JSON Schema leaves out."""
        self._hidden = hidden
        # A model's own validator, which pydantic would otherwise reuse, has no guards.
        self._validator = SchemaValidator(self._copy(root), _use_prebuilt=False)

    def convert(self, value: Any, *, coerce: bool = False, may_set_hidden: bool = False) -> Any:
        """Raises pydantic's `ValidationError`, or whatever else the author's validators raise."""
        token = _input.set(_Input(frozenset(() if coerce else _scalars(value)), may_set_hidden))
        try:
            return self._validator.validate_python(value, strict=False)
        finally:
            _input.reset(token)

    def _copy(self, node: Any, *, is_key: bool = False, engine: str | None = None) -> Any:
        """`engine` is the `regex_engine` of the class that the node is in."""
        inner = partial(self._copy, is_key=is_key, engine=engine)
        if isinstance(node, list | tuple):
            return type(node)(map(inner, node))
        if not isinstance(node, dict):
            return node
        if not isinstance(node.get("type"), str):  # fields by name, or a union's members by tag
            return {name: inner(item) for name, item in node.items()}
        engine = node.get("config", node).get("regex_engine", engine)
        copy = node | {key: inner(node[key], engine=engine) for key in _CHILDREN if key in node}
        if "keys_schema" in node:  # JSON has only strings for keys, so they must be coerced
            copy["keys_schema"] = inner(node["keys_schema"], is_key=True)
        if node["type"] == "union":
            copy["choices"] = list(map(_labelled, node["choices"], copy["choices"]))
        reference = copy.pop("ref", None)
        copy = _with_exact_constraints(copy, engine)
        if not is_key:
            copy = self._guarded(node, copy)
        return copy | {"ref": reference} if reference else copy

    def _guarded(self, node: Node, copy: Any) -> Any:
        before = core_schema.no_info_before_validator_function
        match kind := node["type"]:
            case "function-before" | "function-wrap":
                return core_schema.no_info_wrap_validator_function(_enter_validator, copy)
            case "union":  # each member is tried, so nested unions take exponential time
                return before(passing_checkpoint, copy)
            case "any":
                return before(with_plain_floats, copy)
            case "literal" | "enum":
                choices = node.get("expected") or [member.value for member in node["members"]]
                return before(partial(_guard_choice, choices), copy)
            case "model" | "dataclass" | "typed-dict":
                fields = fields_of(node).items()
                hidden = {k for name, f in fields if id(f) in self._hidden for k in _keys(name, f)}
                return before(partial(_guard_hidden, hidden), copy) if hidden else copy
        return before(partial(_guard_scalar, kind), copy) if kind in _SCALARS else copy


def refused_coercion(error: ValidationError) -> bool:
    return any(problem["type"] == _COERCION for problem in error.errors())


def fields_of(node: Node) -> dict[str, Node]:
    """The fields of a model, a dataclass or a TypedDict, beneath any validators."""
    if node.get("root_model"):
        return {}
    while "schema" in node:
        node = node["schema"]
    fields = node.get("fields", {})
    return fields if isinstance(fields, dict) else {field["name"]: field for field in fields}


def _keys(name: str, field: Node) -> set[str]:
    """Every key by which an input can set a field."""
    alias = field.get("validation_alias", name)
    if isinstance(alias, str):
        return {name, alias}
    paths = alias if isinstance(alias[0], list) else [alias]
    return {name, *(path[0] for path in paths)}


def _labelled(original: Any, copy: Any) -> Any:
    """Errors name a union's member by its label, which would otherwise be that of a guard."""
    if isinstance(copy, tuple):
        return copy
    while original["type"].startswith("function-") and "schema" in original:
        original = original["schema"]
    reference = original.get("schema_ref", original["type"]).partition(":")[0].rpartition(".")[2]
    return copy, getattr(original.get("cls"), "__name__", reference)


def _with_exact_constraints(node: Node, engine: str | None) -> Any:
    """Take over the constraints that pydantic judges in binary, cannot compile or gives to `re`."""
    if node["type"] == "float" and (step := node.pop("multiple_of", None)):
        return _requiring(node, partial(is_multiple, step=step), f"be a multiple of {step}")
    if node["type"] == "function-after":  # where pydantic puts one that follows a validator
        step = getattr(node["function"]["function"], "keywords", {}).get("multiple_of")
        if isinstance(step, float):
            is_met = partial(is_multiple, step=step)
            return _requiring(node["schema"], is_met, f"be a multiple of {step}")
    pattern = node.get("pattern") if node["type"] == "str" else None
    if isinstance(pattern, re.Pattern):
        flags = "".join(letter for letter, flag in _FLAGS.items() if pattern.flags & flag)
        pattern, engine = f"(?{flags})" * bool(flags) + pattern.pattern, "python-re"
    if pattern is not None and (engine == "python-re" or not _suits_pydantic(pattern)):
        del node["pattern"]
        case = {key: node.pop(key) for key in ("to_lower", "to_upper") if key in node}
        checked = _requiring(node, partial(matches, pattern), f"match {pattern!r}")
        # Pydantic changes the case only after it has matched the pattern.
        return core_schema.chain_schema([checked, core_schema.str_schema(**case)])
    return node


def _suits_pydantic(pattern: str) -> bool:
    """Whether pydantic's own engine, which takes linear time, can compile the pattern."""
    try:
        SchemaValidator(core_schema.str_schema(pattern=pattern))
    except (SchemaError, UnicodeError):
        return False
    return True


def _requiring(node: Any, is_met: Callable[[Any], bool], rule: str) -> Any:
    def require(value: Any) -> Any:
        if not is_met(value):
            raise PydanticCustomError("constraint", "Input should {rule}", {"rule": rule})
        return value

    return core_schema.no_info_after_validator_function(require, node)


def _enter_validator(value: Any, validate: Callable[[Any], Any]) -> Any:
    """Beneath an author's validator, a scalar counts as sent only if that validator was given it.

    Otherwise the "1" that it splits from "1,2" would be refused for a "1" elsewhere in the input.
    """
    outer = _input.get(_UNGUARDED)
    token = _input.set(outer._replace(sent=outer.sent.intersection(_scalars(value))))
    try:
        return validate(value)
    finally:
        _input.reset(token)


def _guard_scalar(kind: str, value: Any) -> Any:
    json_type, coercible = _SCALARS[kind]
    is_own_type = kind == "bool" and isinstance(value, bool)
    if isinstance(value, coercible) and not is_own_type and _was_sent(value):
        raise PydanticCustomError(_COERCION, f"Input should be of type '{json_type}'")
    # As a Decimal, 1e30 is the integer that was written, and 1.0000000000000000001 is none.
    is_exact = kind in ("int", "fraction")
    return decimal_of(value) if is_exact and isinstance(value, float) else value


def _guard_choice(choices: list[Any], value: Any) -> Any:
    """Python takes `True` for 1, and lax mode takes "1" for the member of an enum that is 1."""
    if _was_sent(value) and not any(_json_type(one) is _json_type(value) for one in choices):
        listed = ", ".join(map(repr, choices))
        raise PydanticCustomError(_COERCION, "Input should be one of {listed}", {"listed": listed})
    return value


def _guard_hidden(keys: set[str], value: Any) -> Any:
    named = keys & value.keys() if isinstance(value, dict) else None
    if named and not _input.get(_UNGUARDED).may_set_hidden:
        raise PydanticCustomError("hidden", "{key} is not allowed", {"key": repr(min(named))})
    return value


def _json_type(value: Any) -> type:
    value = getattr(value, "value", value)  # a Literal may list members of an enum
    if isinstance(value, int | float):
        return bool if isinstance(value, bool) else float
    return str


def _was_sent(value: Any) -> bool:
    is_scalar = isinstance(value, str | int | float)
    return is_scalar and (type(value), value) in _input.get(_UNGUARDED).sent


def _scalars(value: Any) -> Iterator[tuple[type, Any]]:
    checkpoint()
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _scalars(item)
    elif isinstance(value, str | int | float):
        yield type(value), value
