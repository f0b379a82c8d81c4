"""Models: the base class and the providers' adapters. No provider's SDK is imported until used."""

from perdure.core.errors import Blame, ModelError
from perdure.core.messages import Citation, DataBlock, ProviderToolBlock, Usage
from perdure.core.turns.chunks import (
    CallChunk,
    ModelChunk,
    RestartChunk,
    StopChunk,
    TextChunk,
    ThinkingChunk,
)
from perdure.models.anthropic.messages import AnthropicModel
from perdure.models.base import Model, ModelRequest, ToolSchema
from perdure.models.model_strings import EXAMPLE_MODEL
from perdure.models.openai.chat import OpenAIChatModel
from perdure.models.openai.responses import OpenAIResponsesModel
from perdure.models.prices import Prices
from perdure.models.pydantic_ai.adapter import PydanticAIModel

__all__ = [
    "EXAMPLE_MODEL",
    "AnthropicModel",
    "Blame",
    "CallChunk",
    "Citation",
    "DataBlock",
    "Model",
    "ModelChunk",
    "ModelError",
    "ModelRequest",
    "OpenAIChatModel",
    "OpenAIResponsesModel",
    "Prices",
    "ProviderToolBlock",
    "PydanticAIModel",
    "RestartChunk",
    "StopChunk",
    "TextChunk",
    "ThinkingChunk",
    "ToolSchema",
    "Usage",
]
