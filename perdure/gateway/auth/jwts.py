"""Callers whom an identity provider vouches for."""

import json
import time
from collections.abc import Mapping
from typing import Any

import jwt
from cryptography.hazmat.primitives.asymmetric import ec, ed448, ed25519, rsa
from cryptography.hazmat.primitives.serialization import load_pem_public_key
from fastapi import Request

from perdure.core.errors import ConfigurationError
from perdure.gateway.auth.authentication import bearer_token, unauthenticated
from perdure.gateway.auth.principal import Principal
from perdure.gateway.http.problems import HttpError
from perdure.observability.log import log
from perdure.observability.redaction import keep_secret

_SHORTEST_SECRET = 32
_FETCH_SECONDS = 3
_PAUSE_SECONDS = 5
# The kind of key decides the algorithm. If the token did, a public key could pass for a secret.
_ALGORITHMS = (
    (rsa.RSAPublicKey, ["RS256", "RS384", "RS512", "PS256", "PS384", "PS512"]),
    (ec.EllipticCurvePublicKey, ["ES256", "ES384", "ES512"]),
    (ed25519.Ed25519PublicKey | ed448.Ed448PublicKey, ["EdDSA"]),
    (bytes, ["HS256", "HS384", "HS512"]),
)


class JWTs:
    """Accepts bearer tokens that are JWTs, with the claims `sub`, `roles`, `labels` and `exp`.

    Args:
        keys: The URL of a JSON Web Key Set, or the set itself; a public key in PEM; or a shared
            secret of at least 32 bytes.
        without_labels: Accept a JWT that has no claim `labels`, and so reaches every tenant.
    """

    def __init__(
        self,
        *,
        issuer: str,
        audience: str,
        keys: str | Mapping[str, Any],
        without_labels: bool = False,
    ) -> None:
        if not (issuer and audience and keys):
            raise ConfigurationError("JWTs need an issuer, an audience and keys. Give all three.")
        self._issuer, self._audience, self._without_labels = issuer, audience, without_labels
        try:
            self._keys = _read_keys(keys)
        except (ValueError, jwt.PyJWTError):  # the cause may quote a secret
            raise ConfigurationError(
                "The keys for JWTs cannot be read. Give the URL of a JSON Web Key Set or the set "
                f"itself, a public key in PEM, or a secret of {_SHORTEST_SECRET} bytes or more."
            ) from None

    def __call__(self, request: Request) -> Principal | None:
        """The caller that the request's JWT names, or None if it has no JWT.

        It may fetch keys, so it is not async: the gateway runs it on a thread.
        """
        if (token := bearer_token(request)).count(".") != 2:
            return None
        try:
            key = self._key_for(jwt.get_unverified_header(token).get("kid"))
            claims = jwt.decode(
                token,
                key,
                _algorithms_of(key),
                {"require": ["exp", "sub"], "verify_iat": False},  # clocks differ a little
                audience=self._audience,
                issuer=self._issuer,
            )
        except (jwt.PyJWTError, KeyError) as error:
            why = error if isinstance(error, jwt.InvalidTokenError) else "No key fits it"
            raise unauthenticated(f"The JWT is refused: {why}. Get a new one.") from None
        return self._principal(claims)

    def _key_for(self, id: Any) -> Any:
        if isinstance(self._keys, jwt.PyJWKSet):
            only, *others = self._keys.keys
            return only if id is None and not others else self._keys[id]
        return self._keys.get_signing_key(id) if isinstance(self._keys, _KeysAtUrl) else self._keys

    def _principal(self, claims: Mapping[str, Any]) -> Principal:
        roles = claims.get("roles", [])
        labels = claims.get("labels", {} if self._without_labels else None)
        if "labels" not in claims and labels is None:
            raise unauthenticated(
                "The JWT has no claim `labels`, and so would reach every tenant. Add the claim, "
                "or have the gateway accept JWTs without it."
            )
        try:
            if isinstance(roles, list | str) and isinstance(labels, dict):
                return Principal(claims["sub"], roles, labels)
        except (ConfigurationError, TypeError):
            pass
        raise unauthenticated(
            "The JWT's claims are malformed. Make `sub` a string, `roles` a list of strings, and "
            "`labels` an object of strings."
        )


class _KeysAtUrl(jwt.PyJWKClient):
    """Keys that are fetched, where one failure stands for a while.

    PyJWT fetches under a lock. If the URL does not answer, each request would take its turn to find
    that out, and the last would wait for minutes.
    """

    _paused_until = 0.0

    def fetch_data(self) -> Any:
        if time.monotonic() >= self._paused_until:
            try:
                return super().fetch_data()
            except (jwt.PyJWTError, OSError, ValueError) as error:
                log().warning(f"The keys for JWTs cannot be fetched ({error}). Check their URL.")
                self._paused_until = time.monotonic() + _PAUSE_SECONDS
        detail = "The gateway cannot fetch the keys for JWTs just now. Try again."
        raise HttpError(503, "keys_unavailable", detail)


def _read_keys(keys: str | Mapping[str, Any]) -> Any:
    if not isinstance(keys, str):
        return jwt.PyJWKSet.from_dict(dict(keys))
    if (text := keys.strip()).startswith(("https://", "http://")):
        return _KeysAtUrl(text, timeout=_FETCH_SECONDS)
    if text.startswith("{"):
        return jwt.PyJWKSet.from_dict(json.loads(text))
    if "-----BEGIN" in text:
        _algorithms_of(key := load_pem_public_key(text.encode()))
        return key
    if len(secret := text.encode()) < _SHORTEST_SECRET:
        raise ValueError("the secret is too short")
    keep_secret(text)
    return secret


def _algorithms_of(key: Any) -> list[str]:
    if isinstance(key, jwt.PyJWK):
        return [key.algorithm_name]
    for kind, algorithms in _ALGORITHMS:
        if isinstance(key, kind):
            return algorithms
    raise ValueError("JWTs are not signed with this kind of key")
