"""What one process encrypts with: its own keys, and the store's record of those in use.

The store says which key is current, so that all processes write with the same one. The record also
has the secret of keyed digests. A rotation only encrypts that secret anew, so no digest changes,
and whatever a digest holds, such as a business key, stays held.
"""

import hashlib
import hmac
from binascii import a2b_base64, b2a_base64
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from perdure.core.base_record import Record
from perdure.core.errors import ConfigurationError
from perdure.core.records.plans_and_notes import NOTE_PREFIX
from perdure.core.records.storage import RESERVED
from perdure.plumbing.keys import VARIABLE, Key
from perdure.store.schema.json_text import SEALED, Refused

KEYED = "~k"
"""A keyed digest begins with this."""
# Queries tell these kinds of name apart, so that much of a name stays readable.
_KINDS_OF_NAME = (NOTE_PREFIX, RESERVED)
_KEYED_TOKENS = {"p": "u", "q": "v"}
_ID_END = len(SEALED) + 8
# Each transaction of a step reads the same few short values again.
_REMEMBERED_VALUES, _REMEMBERED_LENGTH = 512, 4096


class KeyState(Record):
    in_use: tuple[str, ...]
    """The ids of the keys that the store or an open history may need. The first is current."""
    retired: tuple[str, ...] = ()
    has_clear_text: bool
    """Whether content from before the keys may be left. Otherwise clear text is refused."""
    since: float
    """When the first key of `in_use` became the current one."""
    secret: str


def key_wanted(store: str, wanted: list[str], keys: Mapping[str, Key]) -> ConfigurationError | None:
    if not (missing := [id for id in wanted if id not in keys]):
        return None
    has = f"has only {', '.join(keys)}" if keys else "is not set"
    remedy = f"Add it to {VARIABLE} (it begins with pdk_{missing[0]}_), and start again."
    if wanted[0] in keys:
        remedy += " An old key can be dropped once `perdure keys rotate` says so."
    return ConfigurationError(
        f"The store {store} needs the key {' and '.join(missing)}, and {VARIABLE} {has}. {remedy}",
        code="key_missing",
    )


class Vault:
    state: KeyState
    current: Key

    def __init__(self, keys: Mapping[str, Key]) -> None:
        self.keys = keys
        self.statements: dict[tuple[object, ...], Any] = {}
        """What `Prepared` has compiled for these keys."""
        self._unseal_again = lru_cache(_REMEMBERED_VALUES)(self.unseal)

    def follow(self, state: KeyState) -> None:
        self._secret = bytes.fromhex(state.secret)
        self.state, self.current = state, self.keys[state.in_use[0]]

    def seal(self, text: str, place: str, key: Key | None = None) -> str:
        if isinstance(text, Refused):  # a copy must not make it look sound
            raise text.error()
        key = key or self.current
        return _as_text(key, key.encrypt(_as_bytes(text), place.encode()))

    def unseal(self, stored: str, place: str) -> str:
        """Raises `ValueError` unless it was sealed for this place, with one of these keys."""
        key, data = self._parse(stored)
        return key.decrypt(data, place.encode()).decode(errors="surrogatepass")

    def open(self, stored: str, place: str) -> str:
        """What cannot be opened is `Refused`, which raises only once it is used."""
        try:
            if self.state.has_clear_text and not stored.startswith(SEALED):
                return stored
            is_short = len(stored) <= _REMEMBERED_LENGTH
            return (self._unseal_again if is_short else self.unseal)(stored, place)
        except ValueError:
            return Refused.at(place)

    def seal_name(self, name: str, key: Key | None = None) -> str:
        if isinstance(name, Refused):
            raise name.error()
        key = key or self.current
        return _kind_of(name) + _as_text(key, key.encrypt_name(_as_bytes(name)))

    def open_name(self, stored: str, place: str) -> str:
        sealed = stored.removeprefix(_kind_of(stored))
        try:
            if self.state.has_clear_text and not sealed.startswith(SEALED):
                return stored
            key, data = self._parse(sealed)
            return key.decrypt_name(data).decode(errors="surrogatepass")
        except ValueError:
            return Refused.at(place)

    def forms_of_name(self, name: str) -> list[str]:
        """Return each form in which a row may have a name while a rotation is unfinished."""
        state = self.state
        forms = [self.seal_name(name, self.keys[id]) for id in state.in_use]
        return [*forms, name] if state.has_clear_text else forms

    def digest(self, plain: str) -> str:
        """Make a keyed digest from a plain one, so that an old row gets it without its content."""
        if plain.startswith(KEYED):
            return plain
        return KEYED + hmac.digest(self._secret, _as_bytes(plain), "sha256").hex()[:32]

    def forms_of_digest(self, plain: str) -> list[str]:
        return [self.digest(plain), plain] if self.state.has_clear_text else [self.digest(plain)]

    def token(self, token: str) -> str:
        """Like `digest`, for a token of the index of words. It keeps its length."""
        if (prefix := _KEYED_TOKENS.get(token[0])) is None:
            return token
        return prefix + hashlib.blake2b(token.encode(), digest_size=6, key=self._secret).hexdigest()

    def forms_of_token(self, plain: str) -> list[str]:
        return [self.token(plain), plain] if self.state.has_clear_text else [self.token(plain)]

    def _parse(self, stored: str) -> tuple[Key, bytes]:
        key = self.keys.get(stored[len(SEALED) : _ID_END])
        if key is None or not stored.startswith(SEALED):
            raise ValueError("It is not sealed with any of these keys.")
        return key, a2b_base64(stored[_ID_END:], strict_mode=True)


def beginnings(key: Key) -> list[str]:
    """How a value or a name begins that is sealed with this key."""
    return [f"{kind}{SEALED}{key.id}" for kind in ("", *_KINDS_OF_NAME)]


def _kind_of(name: str) -> str:
    return next((kind for kind in _KINDS_OF_NAME if name.startswith(kind)), "")


def _as_bytes(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


def _as_text(key: Key, data: bytes) -> str:
    return f"{SEALED}{key.id}{b2a_base64(data, newline=False).decode()}"
