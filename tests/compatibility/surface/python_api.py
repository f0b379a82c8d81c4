"""Lists the Python API, by inspecting what the public modules export."""

import ast
import inspect
import json
import textwrap
import typing
from enum import Enum
from inspect import Parameter
from typing import Unpack, get_args, get_origin

import pytest  # `perdure.testing` defines its fixtures only if pytest is imported first.
from pydantic import BaseModel

import perdure
import perdure.gateway
import perdure.models
import perdure.testing
from tests.compatibility.surface.hints import alternatives, item_type, literals
from tests.compatibility.surface.listing import REQUIRED, choices, default

EXPORTS = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in (perdure, perdure.gateway, perdure.models, perdure.testing)
    for name in sorted(module.__all__)
} | {"perdure.MCPServer": perdure.MCPServer}  # It needs an extra, so `__all__` leaves it out.

# Users are given these, and cannot make them: their constructors take private types.
_NOT_CONSTRUCTED = (perdure.Client, perdure.Reply)
# These pass their `**options` on, which no annotation shows.
_FORWARDS = {perdure.local: perdure.Worker, perdure.Worker: perdure.PerdurePlugin}
_SPECIAL_METHODS = ("__aenter__", "__aexit__", "__add__", "__call__")
_FIXTURE = type(pytest.fixture(lambda: None))


def describe():
    for name, value in EXPORTS.items():
        if inspect.isclass(value):
            yield from describe_class(name, value, is_constructed=value not in _NOT_CONSTRUCTED)
        elif inspect.isfunction(value):
            yield from _function(name, value, "function")
        else:
            members = [member for member in alternatives(value) if not _event_types(member)]
            yield (
                name,
                [
                    "alias",
                    *(f"includes={getattr(member, '__name__', member)}" for member in members),
                ],
            )
    for name, value in vars(perdure.testing).items():
        if isinstance(value, _FIXTURE):
            yield f"fixture {name}", []
    for name, held in _held_types():
        yield from describe_class(name, held, is_constructed=False)


def _held_types():
    """The types that users hold unnamed. Each is listed by how they get it, so it may move."""
    for event in alternatives(perdure.Event):
        yield from ((f"event {kind}", event) for kind in _event_types(event))
    for method in (perdure.Client.sessions, perdure.Client.context, perdure.Client.calls):
        yield f"perdure.Client.{method.__name__}()", item_type(_hints(method)["return"])
    call = item_type(_hints(perdure.Client.calls)["return"])
    yield "perdure.Client.calls().decisions[]", item_type(call.model_fields["decisions"].annotation)
    yield "perdure.DataBlock.from_url().source", type(perdure.DataBlock.from_url("-", "-").source)
    yield "perdure.tool()", type(perdure.tool(name="example")(lambda: None))


def _event_types(cls):
    fields = getattr(cls, "model_fields", {})
    return literals(fields["type"].annotation) if {"type", "offset"} <= fields.keys() else []


def describe_class(name, cls, *, is_constructed=True):
    yield name, ["class", *dict.fromkeys(f"base={base.__name__}" for base in _public_bases(cls))]
    if issubclass(cls, Enum):
        for key, member in cls.__members__.items():
            yield f"{name}.{key}", [f"value={json.dumps(member.value)}"]
        return
    fields = cls.model_fields if issubclass(cls, BaseModel) else {}
    for key, field in fields.items():
        presence = [REQUIRED] if field.is_required() else default(field.default)
        yield f"{name}.{key}", ["field", *presence, *choices(literals(field.annotation))]
    if is_constructed and not fields and _shares_package(cls.__init__, cls):
        yield from _parameters(name, cls.__init__, skip_self=True, forward=_FORWARDS.get(cls))
    for key in sorted(_member_names(cls) - fields.keys()):
        yield from _member(f"{name}.{key}", cls, inspect.getattr_static(cls, key, None))


def _public_bases(cls):
    for base in cls.__mro__[1:]:
        is_plumbing = base.__module__ in ("abc", "enum", "typing") or base is object
        if base in EXPORTS.values() or not (_shares_package(base, cls) or is_plumbing):
            yield base


def _member_names(cls):
    names = set(getattr(cls, "__dataclass_fields__", ()))
    for base in (base for base in cls.__mro__ if _shares_package(base, cls)):
        names |= vars(base).keys() | _assigned_to_self(base)
    names -= {*dir(BaseModel)} if issubclass(cls, BaseModel) else set()
    return {name for name in names if not name.startswith("_") or name in _SPECIAL_METHODS}


def _assigned_to_self(cls):
    """Instance attributes. Only the source has them, short of making an instance of each class."""
    try:
        source = textwrap.dedent(inspect.getsource(cls))
    except OSError:  # Pydantic makes a class for each use of a generic model.
        return set()
    attributes = (node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Attribute))
    return {
        node.attr
        for node in attributes
        if isinstance(node.ctx, ast.Store) and getattr(node.value, "id", None) == "self"
    }


def _member(name, cls, value):
    if isinstance(value, classmethod):
        yield from _function(name, value.__func__, "classmethod")
    elif inspect.isfunction(value) and value.__name__ != "<lambda>":  # That is a field's default.
        must_define = getattr(value, "__isabstractmethod__", typing.Protocol in cls.__bases__)
        yield from _function(name, value, "method", *[REQUIRED] * must_define)
    else:  # To its reader a property is an attribute, so either may become the other.
        yield name, ["attribute"]


def _function(name, function, kind, *traits):
    yield name, [kind, *["async"] * inspect.iscoroutinefunction(function), *traits]
    yield from _parameters(name, function, kind != "function", _FORWARDS.get(function))


def _parameters(owner, function, skip_self, forward=None):
    """With `*` and `**` under those names alone, since callers never write the rest."""
    hints, parameters = _hints(function), list(inspect.signature(function).parameters.values())
    for position, parameter in enumerate(parameters[skip_self:]):
        if parameter.kind is Parameter.VAR_POSITIONAL:
            yield f"{owner}(*)", [f"position={position}"]
        elif parameter.kind is Parameter.VAR_KEYWORD:
            options = dict(_options(function, forward))
            yield from ((f"{owner}({key})", traits) for key, traits in options.items())
            if forward or not options:
                yield f"{owner}(**)", []
        else:
            traits = _parameter(parameter, hints.get(parameter.name))
            is_positional = parameter.kind is not Parameter.KEYWORD_ONLY
            yield f"{owner}({parameter.name})", [f"position={position}"] * is_positional + traits


def _parameter(parameter, hint):
    by_keyword = ["keyword"] * (parameter.kind is not Parameter.POSITIONAL_ONLY)
    presence = [REQUIRED] if parameter.default is Parameter.empty else default(parameter.default)
    return by_keyword + presence + choices(literals(hint))


def _options(function, forward):
    """What `**options` takes, by its `Unpack[...]`, its overloads, and where it is passed on."""
    own = inspect.signature(function).parameters
    variants = [function, *typing.get_overloads(function)]
    while forward:
        variants.append(forward.__init__)
        forward = _FORWARDS.get(forward)
    for variant in variants:
        hints = _hints(variant)
        for name, parameter in inspect.signature(variant).parameters.items():
            if parameter.kind is Parameter.KEYWORD_ONLY and name not in own:
                # A function that passes an option on may give it a default of its own.
                yield name, ["keyword", *choices(literals(hints.get(name)))]
            elif get_origin(hints.get(name)) is Unpack:
                [options] = get_args(hints[name])
                for key, hint in _hints(options).items():
                    presence = [REQUIRED] * (key in options.__required_keys__)
                    yield key, ["keyword", *presence, *choices(literals(hint))]


def _hints(value):
    """A name that is imported only for type checkers may be an export. Otherwise, do without."""
    exports = {name.rpartition(".")[2]: export for name, export in EXPORTS.items()}
    try:
        return typing.get_type_hints(value, localns=exports)
    except NameError:
        return value.__annotations__


def _shares_package(value, cls):
    """What a class inherits from another library is that library's promise."""
    return _package(value) == _package(cls)


def _package(value):
    return getattr(value, "__module__", "").partition(".")[0]
