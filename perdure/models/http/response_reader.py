"""The part of a model call that differs between APIs. It does no I/O."""

from abc import ABC, abstractmethod
from collections.abc import Iterator

from perdure.core.base_record import Json
from perdure.core.messages import Usage
from perdure.core.turns.chunks import Key, ModelChunk, StopChunk, TextChunk

REFUSED = "The provider declined to answer this request."


class Reader(ABC):
    """Turns the raw JSON of one call's responses into chunks."""

    complete = False
    """Whether the provider has said that the response is over."""
    _has_text = False

    @abstractmethod
    def read_event(self, event: Json) -> Iterator[ModelChunk]:
        """Read one event of a streamed response."""

    @abstractmethod
    def read_whole(self, response: Json) -> Iterator[ModelChunk]:
        """Read a response that was not streamed."""

    def follow_up(self, body: Json) -> Json | None:
        """The request that carries this turn on, if the provider paused it."""
        return None

    def _text(self, text: str, key: Key, extras: Json | None = None) -> TextChunk:
        self._has_text = self._has_text or bool(text.strip())
        return TextChunk(text, key, extras)

    def _refusal(self, explanation: str | None = None) -> Iterator[ModelChunk]:
        if not self._has_text:
            yield TextChunk(explanation or REFUSED, "refusal")
        elif explanation:
            yield TextChunk(f"\n\n{explanation}", "refusal")
        yield StopChunk("refusal")


def openai_usage(usage: Json, input_name: str, output_name: str) -> Usage:
    """OpenAI's two APIs count alike, under different names."""
    details = usage.get(f"{input_name}_details") or {}
    return Usage(
        input_tokens=usage.get(input_name) or 0,
        output_tokens=usage.get(output_name) or 0,
        cached_tokens=details.get("cached_tokens") or 0,
        cache_write_tokens=details.get("cache_write_tokens") or 0,
    )
