"""Taking type hints apart."""

import inspect
from enum import Enum
from types import UnionType
from typing import Annotated, Literal, Union, get_args, get_origin


def alternatives(hint):
    if get_origin(hint) is Annotated:
        return alternatives(get_args(hint)[0])
    if get_origin(hint) in (Union, UnionType):
        return [alternative for member in get_args(hint) for alternative in alternatives(member)]
    return [hint]


def literals(hint):
    """An enum counts too, so that it may take the place of a `Literal` of the same strings."""
    values = []
    for alternative in alternatives(hint):
        if get_origin(alternative) is Literal:
            values += get_args(alternative)
        elif inspect.isclass(alternative) and issubclass(alternative, Enum):
            values += [member.value for member in alternative]
    return list(dict.fromkeys(values))


def item_type(hint):
    """The type in a list or a tuple, or else the type itself."""
    return get_args(hint)[0] if get_origin(hint) else hint
