"""Telling whether a thinking block is still valid.

Anthropic binds each block to the system prompt, tools and messages before it, and rejects it
once any of them has changed. So each block is stored with a seal: a digest of all that, and of
the block. It is replayed only where the seal comes out the same.
"""

import copy
import hashlib
import json

from perdure.core.base_record import Json

_encode = json.JSONEncoder(sort_keys=True, check_circular=False).encode


class Prefix:
    """The conversation as sent so far. Nothing is hashed until a seal is asked for."""

    def __init__(self, body: Json) -> None:
        self._hash = hashlib.sha256()
        self._head = [body.get("system"), body.get("tools")]
        self._pending: list[Json] = []

    def add(self, block: Json) -> None:
        self._pending.append(block)

    def copy(self) -> "Prefix":
        other = copy.copy(self)
        other._hash, other._pending = self._hash.copy(), list(self._pending)
        return other

    def seal(self, block: Json) -> str:
        """The seal of `block`, were it to come next."""
        if self._head:
            self._hash.update(json.dumps(self._head).encode())
            self._head = []
        self._hash.update("".join(map(_encode, self._pending)).encode())
        self._pending.clear()
        sealed = self._hash.copy()
        sealed.update(_encode(block).encode())
        return sealed.hexdigest()[:32]
