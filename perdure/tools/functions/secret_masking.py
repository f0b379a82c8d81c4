"""Keeping the values that a tool's author bound or hid out of its error messages."""

import dataclasses
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import islice
from os import PathLike, fsdecode
from typing import Any
from urllib.parse import quote, quote_plus

from pydantic import BaseModel, Secret, SecretBytes, SecretStr

CREDENTIAL_NAME = re.compile("KEY|TOKEN|SECRET|PASSWORD|AUTH(?!OR)|AUTHORI[SZ]", re.IGNORECASE)
# A shorter text is masked only as a whole word, and a shorter number not at all.
_DISTINCTIVE = 8
# A shorter text hides nothing, and masking it would garble words such as "a" and "in".
_SHORTEST = 3
_DEEPEST, _MOST_ITEMS = 4, 200


def mask(text: str, hidden: Iterable[Any], holders: Iterable[Any]) -> str:
    """`text` with `***` for what is private.

    Args:
        hidden: Values that are private with all that is in them.
        holders: Values of which only the credentials are, such as a method's instance.
    """
    secrets = {one for value in hidden for one in _texts(value, True, _DEEPEST)}
    secrets |= {one for value in holders for one in _texts(value, False, _DEEPEST)}
    forms = {form for secret in secrets for form in _forms(secret) if form in text}
    for form in sorted(forms, key=len, reverse=True):
        if len(form) >= _DISTINCTIVE:
            text = text.replace(form, "***")
        elif len(form) >= _SHORTEST and re.search(r"\w", form):
            text = re.sub(rf"(?<!\w){re.escape(form)}(?!\w)", "***", text)
    return text


def _texts(value: Any, is_private: bool, depth: int) -> Iterator[str]:
    if isinstance(value, Secret | SecretStr | SecretBytes):
        yield from _texts(value.get_secret_value(), True, depth)
    elif isinstance(value, str | bytes | PathLike):
        yield from [fsdecode(value)] if is_private else []
    elif isinstance(value, int):
        yield from [str(value)] if is_private and 10**7 <= abs(value) < 10**100 else []
    elif depth:
        # A bound record is private as a whole. A client or a connection holds much that is not.
        is_record = isinstance(value, Mapping | list | tuple | set | frozenset | BaseModel)
        is_private &= is_record or dataclasses.is_dataclass(value)
        for name, item in _members(value):
            is_credential = isinstance(name, str) and bool(CREDENTIAL_NAME.search(name))
            yield from _texts(item, is_private or is_credential, depth - 1)


def _members(value: Any) -> list[tuple[Any, Any]]:
    if isinstance(value, list | tuple | set | frozenset):
        return list(islice(enumerate(value), _MOST_ITEMS))
    if dataclasses.is_dataclass(value):
        return [(f.name, getattr(value, f.name, None)) for f in dataclasses.fields(value)]
    if isinstance(value, Mapping):  # such as a client's headers
        with suppress(Exception):
            return list(islice(value.items(), _MOST_ITEMS))
    slots = (name for base in type(value).__mro__ for name in vars(base).get("__slots__", ()))
    members = {name: getattr(value, name, None) for name in slots if not name.startswith("__")}
    return list(islice({**members, **getattr(value, "__dict__", {})}.items(), _MOST_ITEMS))


def _forms(secret: str) -> set[str]:
    """The secret as it is, inside a repr, inside a URL, and without a scheme such as `Bearer`."""
    encoded = secret.encode("utf-8", "surrogatepass")
    forms = {secret, repr(secret)[1:-1], quote(encoded, safe=""), quote_plus(encoded)}
    _, _, token = secret.rpartition(" ")
    return forms | {token} if len(token) >= _DISTINCTIVE else forms
