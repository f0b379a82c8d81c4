"""Seeing through partials, methods, decorators and callable objects to what is left to give."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from inspect import Parameter
from typing import Any, get_origin

from perdure.tools.base import Tool

_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


@dataclass(frozen=True, repr=False)
class Target:
    """What a callable comes down to. It has no repr, for that would show the bound values."""

    name: str
    docstring: str
    parameters: tuple[Parameter, ...]
    """The parameters that are not bound."""
    function: Any
    """The innermost function, in whose scope the annotations were written."""
    bound: tuple[Any, ...] = ()
    instance: Any = None
    """The `self` or `cls` of a method."""
    tool: Tool | None = None
    """The tool that was wrapped, if any."""

    @property
    def awaits_instance(self) -> bool:
        """Whether this is a function from a class body, which still lacks its `self` or `cls`."""
        scope = getattr(self.function, "__qualname__", "").rpartition(".")[0]
        if not (self.parameters and scope) or scope.endswith("<locals>"):
            return False
        first, is_bound = self.parameters[0], self.instance is not None or bool(self.bound)
        return first.name in ("self", "cls") and not is_bound


def target_of(function: Callable[..., Any]) -> Target:
    """Raises `ValueError` or `TypeError` for a builtin that has no signature."""
    # `inspect.signature` does not do: it shows a bound keyword as a default, and it skips a
    # partial altogether if that was given its function's name by `functools.wraps`.
    if isinstance(function, Tool) and hasattr(function, "function"):
        inner = target_of(function.function)
        return replace(inner, name=function.name, tool=function)
    if isinstance(function, partial):
        inner = _bind(target_of(function.func), function.args, function.keywords)
        values = (*inner.bound, *function.args, *function.keywords.values())
        return _renamed(replace(inner, bound=values), vars(function))
    if inspect.ismethod(function):
        inner = _bind(target_of(function.__func__), [function.__self__], {})
        return replace(inner, instance=function.__self__, docstring=_doc(function, inner))
    if hasattr(function, "__wrapped__"):
        return _through_decorator(function, target_of(function.__wrapped__))
    if inspect.isroutine(function) or inspect.isclass(function):
        return Target(function.__name__, _doc(function), _parameters(function), function)
    inner = target_of(function.__call__)  # type: ignore[operator]
    # `inspect.getdoc` would give the docstring of `type.__call__`, or of a base such as `Generic`.
    docs = (type(function).__doc__, inner.function.__doc__)
    written = [inspect.cleandoc(doc) for doc in docs if doc and not _is_generated(doc, function)]
    inner = replace(inner, name=type(function).__name__, docstring="\n\n".join(written))
    return _renamed(inner, getattr(function, "__dict__", {}))


def label(value: object) -> str:
    """How an error names a value, since the repr of a partial or a method shows what is bound."""
    if isinstance(value, str | int | float | Tool | None) or get_origin(value):
        return repr(value)
    if isinstance(value, partial):
        return f"a partial of {label(value.func)}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(label, value))}]"
    name = getattr(value, "__qualname__", None)
    return name if isinstance(name, str) else f"an object of type {type(value).__name__}"


def _bind(target: Target, args: Any, keywords: dict[str, Any]) -> Target:
    positional = [p.name for p in target.parameters if p.kind in _POSITIONAL]
    named = {p.name for p in target.parameters if p.kind not in (*VARIADIC, p.POSITIONAL_ONLY)}
    taken = {*positional[: len(args)], *(named & keywords.keys())}
    surplus: dict[Any, bool] = {
        Parameter.VAR_POSITIONAL: len(args) > len(positional),
        Parameter.VAR_KEYWORD: bool(keywords.keys() - named),
    }
    kinds = {p.kind for p in target.parameters}
    if any(is_given and kind not in kinds for kind, is_given in surplus.items()):
        raise TypeError(f"{target.name} does not take all the arguments that are bound to it")
    left = (p for p in target.parameters if p.name not in taken and not surplus.get(p.kind))
    return replace(target, parameters=tuple(left))


def _through_decorator(wrapper: Any, inner: Target) -> Target:
    if not hasattr(wrapper.__wrapped__, "__name__"):
        # Of a partial or another object, `wraps` copies the class's docstring, and no name.
        is_copied = wrapper.__doc__ == wrapper.__wrapped__.__doc__
        inner = inner if is_copied else replace(inner, docstring=_doc(wrapper, inner))
    else:
        name = getattr(wrapper, "__name__", inner.name)
        inner = replace(inner, name=name, docstring=_doc(wrapper, inner))
    if not (inspect.isfunction(wrapper) or hasattr(wrapper, "__signature__")):
        return inner
    own = _parameters(wrapper)
    if any(p.kind in VARIADIC for p in own):
        return inner
    # A wrapper that spells its parameters out supplies the function's other ones itself.
    known = {p.name: p for p in inner.parameters}
    if hasattr(wrapper, "__signature__") or not known.keys() >= {p.name for p in own}:
        return replace(inner, parameters=own)
    return replace(inner, parameters=tuple(known[p.name].replace(kind=p.kind) for p in own))


def _renamed(target: Target, attributes: dict[str, Any]) -> Target:
    docstring = inspect.cleandoc(attributes.get("__doc__") or "") or target.docstring
    return replace(target, name=attributes.get("__name__", target.name), docstring=docstring)


def _parameters(function: Any) -> tuple[Parameter, ...]:
    return tuple(inspect.signature(function, follow_wrapped=False).parameters.values())


def _doc(function: Any, inner: Target | None = None) -> str:
    if isinstance(getattr(function, "__func__", None), Tool | partial) and inner:
        return inner.docstring
    return inspect.getdoc(function) or (inner.docstring if inner else "")


def _is_generated(docstring: str, instance: object) -> bool:
    """A dataclass with no docstring is given its signature as one, defaults included."""
    return docstring.startswith(f"{type(instance).__name__}(")
