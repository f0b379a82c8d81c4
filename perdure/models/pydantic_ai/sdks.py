"""What pydantic-ai leaves to the providers' SDKs: retries, hanging up, and credentials."""

import asyncio
import copy
import os
from collections.abc import Iterable
from contextlib import suppress
from contextvars import ContextVar
from operator import attrgetter
from typing import Any

from pydantic_ai.models import Model, StreamedResponse
from pydantic_ai.models.wrapper import WrapperModel

from perdure.core.errors import ConfigurationError
from perdure.observability.redaction import keep_secret

is_our_call = ContextVar("is_our_call", default=False)
"""A user's client retries as before when anyone else calls it."""
_KEYS = ("api_key", "auth_token", "_api_client.api_key", "_request_signer._auth_token.token")


def is_a(value: object, name: str) -> bool:
    """As `isinstance`, which would have to import an SDK that may not be installed."""
    return any(cls.__name__ == name for cls in type(value).__mro__)


def without_retries(model: Any) -> Model:
    """The model, without the retries that the setting `max_retries` does not turn off."""
    if isinstance(model, WrapperModel):
        model = copy.copy(model)
        model.wrapped = without_retries(model.wrapped)
    elif is_a(model, "BedrockConverseModel"):
        model.client.meta.events.register_first(
            "needs-retry.bedrock-runtime", _refuse_retry, unique_id="perdure-no-retries"
        )
    elif is_a(model, "GoogleModel"):
        build, model = model._build_content_and_config, copy.copy(model)

        async def build_for_one_request(*arguments: Any) -> tuple[Any, Any]:
            # To continue a response, the SDK also sends a failed request again, three times.
            contents, config = await build(*arguments)
            once = {
                "automatic_continuation": False,
                "automatic_function_calling": {"disable": True},
            }
            return contents, config | once

        model._build_content_and_config = build_for_one_request
    result: Model = model
    return result


def _refuse_retry(**_: object) -> bool | None:
    return False if is_our_call.get() else None


async def hang_up(stream: StreamedResponse) -> None:
    """Google's SDK closes a connection only if it is interrupted while it reads from it."""
    if is_a(stream, "GeminiStreamedResponse"):
        with suppress(Exception):
            async with asyncio.timeout(0):
                async for _ in stream:
                    pass


def check_credentials(model: Model, variables: Iterable[str]) -> None:
    """Keep them secret, and miss them now where the SDK would miss them only in a call."""
    client: Any = getattr(model, "client", None)
    for variable in variables:
        keep_secret(os.environ.get(variable))
    for path in _KEYS:
        with suppress(AttributeError):
            keep_secret(key := attrgetter(path)(client))
            if isinstance(key, str) and not (key.isascii() and key.isprintable()):
                raise ConfigurationError(
                    "The API key holds characters that an HTTP header cannot carry. Copy it again."
                )
    if is_a(model, "BedrockConverseModel"):
        credentials = client._get_credentials()
        # Credentials that are renewed have no such fields, and reading theirs would fetch them.
        for name in ("secret_key", "token"):
            keep_secret(getattr(credentials, "__dict__", {}).get(name))
        if credentials is None and client.meta.config.signature_version == "v4":
            raise ConfigurationError(
                "No AWS credentials were found. Where the worker runs, set AWS_PROFILE, "
                "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_BEARER_TOKEN_BEDROCK."
            )
    elif is_a(model, "GoogleModel"):
        api = client._api_client
        if api.project and not (api.api_key or api._credentials):
            import google.auth

            google.auth.default()
