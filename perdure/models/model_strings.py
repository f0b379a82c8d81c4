"""Model strings, such as `anthropic:NAME`."""

import re
from difflib import get_close_matches
from weakref import WeakKeyDictionary

from perdure.core.errors import ConfigurationError
from perdure.models.anthropic.messages import AnthropicModel
from perdure.models.base import Model
from perdure.models.http.provider_model import ProviderModel
from perdure.models.openai.chat import OpenAIChatModel
from perdure.models.openai.responses import OpenAIResponsesModel

EXAMPLE_MODEL = "openai-responses:gpt-6.1-terra"
"""What hints and examples suggest. Providers retire models, so an app should name its own."""

_PREFIXES: dict[str, type[ProviderModel]] = {
    "openai": OpenAIChatModel,
    "openai-responses": OpenAIResponsesModel,
    "anthropic": AnthropicModel,
}
_FORMS = ", ".join(f"'{prefix}:NAME'" for prefix in _PREFIXES)
_strings: WeakKeyDictionary[ProviderModel, str] = WeakKeyDictionary()


def resolve_model(model: str | Model) -> Model:
    """The model that a string names. A `Model` is returned as it is."""
    if isinstance(model, Model):
        return model
    hint = ""
    if isinstance(model, str):
        prefix, _, name = model.partition(":")
        if prefix in _PREFIXES and name.strip():
            resolved = _PREFIXES[prefix](name.strip())
            _strings[resolved] = f"{prefix}:{resolved.name}"
            return resolved
        if guess := _guess(model):
            hint = f" Did you mean {guess!r}?"
    raise ConfigurationError(
        f"{model!r} is not a model. Give one of {_FORMS}, or a Model object.{hint}"
    )


def string_of(model: Model) -> str | None:
    """The string that `model` was resolved from, unless it was given as an object."""
    return _strings.get(model) if isinstance(model, ProviderModel) else None


def _guess(text: str) -> str | None:
    prefix, *rest = re.split("[:/]", text.strip(), maxsplit=1)
    if near := get_close_matches(prefix.lower(), _PREFIXES, n=1):
        return f"{near[0]}:{''.join(rest).strip() or 'NAME'}"
    if text.startswith("claude"):
        return f"anthropic:{text}"
    # OpenAI's current models refuse tools on Chat Completions.
    return f"openai-responses:{text}" if re.match(r"gpt|o\d", text) else None
