"""Counting a streamed turn against the limits."""

from dataclasses import replace

from perdure.core.errors import LimitExceeded
from perdure.core.messages import DataBlock, ProviderToolBlock, Usage
from perdure.core.records.limits import Limits
from perdure.core.text import utf8_size
from perdure.core.turns.chunks import (
    CallChunk,
    ModelChunk,
    RestartChunk,
    StopChunk,
    TextChunk,
    ThinkingChunk,
)


class TurnSize:
    def __init__(self, limits: Limits) -> None:
        self.chunks = 0
        self.exceeded: LimitExceeded | None = None
        """Set once a chunk has not fitted whole."""
        self._limits = limits
        self._bytes = 0
        self._parts = 0
        self._keys: set[object] = set()
        self._sizes: dict[object, int] = {}
        self._last_key: object = None

    def take(self, chunk: ModelChunk) -> ModelChunk | None:
        """As much of `chunk` as the turn has room for."""
        limits = self._limits
        if isinstance(chunk, StopChunk):
            return chunk
        self.chunks += 1
        if self.chunks > limits.turn_chunks:
            self.exceeded = limits.exceeded("turn_chunks", "The number of chunks in this turn")
            return None
        if isinstance(chunk, Usage | RestartChunk):
            return chunk
        name = chunk.id if isinstance(chunk, DataBlock | ProviderToolBlock) else chunk.key
        key = (type(chunk), name)
        self._parts += key != self._last_key if name is None else key not in self._keys
        self._keys.add(key)
        self._last_key = key
        if self._parts > limits.message_parts:
            self.exceeded = limits.exceeded("message_parts", "The number of blocks in this turn")
            return None
        text = _text_in(chunk)
        room = limits.turn_bytes - self._bytes
        self._bytes += (size := utf8_size(text))
        if isinstance(chunk, DataBlock | ProviderToolBlock):  # it replaces its earlier form
            self._bytes -= self._sizes.get(key, 0)
            self._sizes[key] = size
        if self._bytes <= limits.turn_bytes:
            return chunk
        self.exceeded = limits.exceeded("turn_bytes", "The size of this turn")
        if isinstance(chunk, DataBlock | ProviderToolBlock):
            return None
        head = text[:room].encode("utf-8", "replace")[:room].decode("utf-8", "ignore")
        if isinstance(chunk, CallChunk):
            return replace(chunk, input=head)
        return replace(chunk, text=head)


def _text_in(chunk: TextChunk | ThinkingChunk | CallChunk | DataBlock | ProviderToolBlock) -> str:
    if isinstance(chunk, TextChunk | ThinkingChunk):
        return chunk.text
    if isinstance(chunk, DataBlock):
        return chunk.source.data or chunk.source.url or ""
    return chunk.input if isinstance(chunk, CallChunk) else chunk.input + chunk.output
