"""Keeps credentials out of error messages, which travel to logs, history and the store."""

import traceback
from collections.abc import Mapping

# The variables in which Perdure itself expects a credential.
SECRET_VARIABLES = (
    "OPENAI_API_KEY",
    "ANTHROPIC_API_KEY",
    "ANTHROPIC_AUTH_TOKEN",
    "TEMPORAL_API_KEY",
    "PERDURE_STORE",
    "PGPASSWORD",
)
# Anything shorter is a placeholder, and masking it would garble ordinary words.
_SHORTEST_SECRET = 8
_secrets: set[str] = set()


def keep_secret(value: object) -> None:
    if isinstance(value, str) and len(value) >= _SHORTEST_SECRET:
        _secrets.add(value)


def keep_secrets_of(environment: Mapping[str, str]) -> None:
    for variable in SECRET_VARIABLES:
        if variable != "PERDURE_STORE":  # the store masks its own password
            keep_secret(environment.get(variable))


def redact(text: str) -> str:
    # There may be one for each tenant, and another thread may be adding to them.
    present = [secret for secret in tuple(_secrets) if secret in text]
    for secret in sorted(present, key=len, reverse=True):
        text = text.replace(secret, "***")
    return text


def describe(error: BaseException) -> str:
    """An exception's type and message, fit to be shown and stored."""
    message = redact(str(error))
    return f"{type(error).__name__}: {message}" if message else type(error).__name__


def traceback_of(error: BaseException) -> str:
    return redact("".join(traceback.format_exception(error)))
