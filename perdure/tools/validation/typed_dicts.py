"""`typing.TypedDict` on Python 3.11, where pydantic takes only that of `typing_extensions`."""

import dataclasses
import sys
import types
import typing
from collections.abc import Mapping
from typing import Any, Generic, get_args, get_origin

import typing_extensions
from pydantic import GetCoreSchemaHandler

_HOOK = "__get_pydantic_core_schema__"
_COPIED = (
    *("__annotations__", "__doc__", "__module__", "__qualname__", "__pydantic_config__"),
    *("__required_keys__", "__optional_keys__", "__total__"),
)


def admit_typed_dicts(annotation: Any, namespace: Mapping[str, Any]) -> None:
    """Give each `typing.TypedDict` within `annotation` pydantic's hook for a custom schema.

    The hook goes on the class itself, since it may be reached through the field of a dataclass,
    whose annotation cannot be replaced.
    """
    if sys.version_info >= (3, 12):
        return
    seen: dict[int, Any] = {}
    queue = [annotation]
    for item in queue:
        if id(item) not in seen:
            seen[id(item)] = item
            queue += _parts(item, namespace)
            if typing.is_typeddict(item) and not hasattr(item, _HOOK):
                setattr(item, _HOOK, _hook(item))


def _parts(annotation: Any, namespace: Mapping[str, Any]) -> list[Any]:
    if origin := get_origin(annotation):
        return [origin, *get_args(annotation)]
    if isinstance(annotation, typing_extensions.TypeAliasType):
        return [annotation.__value__]
    if isinstance(annotation, typing.NewType):
        return [annotation.__supertype__]
    if isinstance(annotation, typing.TypeVar):
        return [annotation.__bound__, *annotation.__constraints__]
    if not isinstance(annotation, type):
        return []
    if not (dataclasses.is_dataclass(annotation) or issubclass(annotation, dict | tuple)):
        return []
    module = getattr(sys.modules.get(annotation.__module__), "__dict__", {})
    names = {**module, **namespace, annotation.__name__: annotation}
    try:
        return list(typing.get_type_hints(annotation, localns=names).values())
    except (NameError, TypeError):  # pydantic reports it
        return []


def _hook(original: Any) -> Any:
    parameters = getattr(original, "__parameters__", ())
    bases = (typing_extensions.TypedDict, *([Generic[parameters]] if parameters else []))  # type: ignore[index]
    twin: Any = types.new_class(original.__name__, bases)
    for name in _COPIED:
        if hasattr(original, name):
            setattr(twin, name, getattr(original, name))

    def schema(source: Any, handler: GetCoreSchemaHandler) -> Any:
        return handler(twin[get_args(source)] if get_args(source) else twin)

    return staticmethod(schema)
