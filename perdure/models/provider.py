"""What the providers' adapters have in common."""

from collections.abc import AsyncIterator
from typing import Any

from perdure.core.chunks import ModelChunk
from perdure.models.base import Model, ModelRequest


class ProviderModel(Model):
    def __init__(self, name: str, *, context_size: int = 128_000, **parameters: Any) -> None:
        self.name = name
        self.context_size = context_size
        self.parameters = parameters

    def generate(self, request: ModelRequest) -> AsyncIterator[ModelChunk]:
        raise NotImplementedError
