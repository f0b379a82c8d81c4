"""A model of pydantic-ai with its settings and tools, checked and ready to be called."""

import asyncio
import sys
from collections.abc import Sequence
from difflib import get_close_matches
from typing import Any, cast
from urllib.parse import urlsplit

from pydantic import TypeAdapter
from pydantic_ai.models import Model, ModelRequestParameters, infer_model
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.wrapper import WrapperModel
from pydantic_ai.native_tools import NATIVE_TOOL_TYPES, AbstractNativeTool
from pydantic_ai.providers import Provider, infer_provider, infer_provider_class
from pydantic_ai.settings import ModelSettings

from perdure.core.base_record import Json
from perdure.core.errors import ConfigurationError
from perdure.models.formatting.provider_extras import Provenance
from perdure.models.http.sdk_clients import keep_header_secrets
from perdure.models.pydantic_ai.sdks import check_credentials, is_a, without_retries
from perdure.models.pydantic_ai.side_loop import side_loop
from perdure.observability.redaction import keep_secret


class Backend:
    def __init__(
        self,
        model: str | Model,
        access: Json,
        settings: Json,
        tools: Sequence[Any],
        timeout: float | None,
    ) -> None:
        self.timeout = timeout
        self._is_ours = isinstance(model, str)
        if isinstance(model, str):
            model = infer_model(model, lambda name: _provider(name, access, timeout))
            _check_names(settings, model)
        self.inner = model
        """The model that makes the request, inside any wrappers."""
        while isinstance(self.inner, WrapperModel):
            self.inner = self.inner.wrapped
        if isinstance(self.inner, FallbackModel):
            raise ConfigurationError("Give the agent a fallback_model in place of a FallbackModel.")
        self.model = without_retries(model)
        self.settings = _settings(self.inner, settings, timeout)
        self.tools = [_native_tool(tool) for tool in tools]
        address = urlsplit(model.base_url or "")
        if address.netloc == "" and "base_url" in access:
            raise ConfigurationError("base_url= must begin with http:// or https://.")
        self.address = address.netloc.rpartition("@")[2] or "the provider"
        self.origin = Provenance("pydantic-ai", model.model_id, address.hostname or "")
        variables = getattr(model.provider, "credential_env_vars", ())
        self.key_variable: str = variables[0] if variables else "the SDK's credentials"
        check_credentials(self.inner, variables)
        # This raises for a tool that the model lacks, and for a model that writes no text.
        model.prepare_request(self.settings, ModelRequestParameters(native_tools=self.tools))

    def loop(self) -> asyncio.AbstractEventLoop:
        """Where to call. A user's async client may be in use on their loop, so it stays there."""
        is_free = self._is_ours or is_a(self.inner, "BedrockConverseModel")
        return side_loop() if is_free else asyncio.get_running_loop()

    async def aclose(self) -> None:
        if self._is_ours:
            await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(self._close(), side_loop()))

    async def _close(self) -> None:
        async with self.model:  # On leaving, a provider closes the HTTP client that it made.
            if is_a(self.model, "BedrockConverseModel"):
                cast(Any, self.model).client.close()


def _provider(name: str, access: Json, timeout: float | None) -> Provider[Any]:
    if name == "bedrock":  # It has no timeout among its settings.
        access = access | {"aws_read_timeout": timeout}
    if not access:
        return infer_provider(name)
    if name.startswith("gateway/"):
        from pydantic_ai.providers.gateway import gateway_provider

        return gateway_provider(name.removeprefix("gateway/"), **access)
    return infer_provider_class(name)(**access)


def _check_names(settings: Json, model: Model) -> None:
    """pydantic-ai ignores a setting that it does not know, even a mistyped guardrail."""
    known = set(ModelSettings.__annotations__)
    for cls in type(model).__mro__:
        for name, value in vars(sys.modules[cls.__module__]).items():
            if name.endswith("ModelSettings"):
                known.update(value.__annotations__)
    for name in settings.keys() - known:
        hint = "".join(f" Did you mean {near}=?" for near in get_close_matches(name, known, n=1))
        raise ConfigurationError(f"pydantic-ai has no setting {name}= for this model.{hint}")


def _settings(model: Model, given: Json, timeout: float | None) -> ModelSettings:
    fixed = {"max_retries": 0, "timeout": timeout}
    fixed = {name: value for name, value in fixed.items() if name not in model.unsupported_settings}
    settings: Json = {"cache": True, **(model.settings or {}), **given, **fixed}
    keep_header_secrets(settings.get("extra_headers") or {})
    return cast(ModelSettings, {name: v for name, v in settings.items() if v is not None})


def _native_tool(given: Any) -> AbstractNativeTool:
    tool = {"kind": given} if isinstance(given, str) else given
    if isinstance(tool, dict) and tool.get("kind") in NATIVE_TOOL_TYPES:
        tool = TypeAdapter(NATIVE_TOOL_TYPES[tool["kind"]]).validate_python(tool)
    if not isinstance(tool, AbstractNativeTool):
        raise ConfigurationError(
            "tools= takes pydantic-ai's native tools, and their kinds: "
            f"{', '.join(sorted(NATIVE_TOOL_TYPES))}. Give your own tools to the agent."
        )
    keep_secret(getattr(tool, "authorization_token", None))
    keep_header_secrets(getattr(tool, "headers", None) or {})
    return tool
