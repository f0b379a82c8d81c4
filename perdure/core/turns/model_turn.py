"""One model turn, as it streams: chunks go in; events and blocks come out."""

from dataclasses import dataclass, field

from perdure.core import events as ev
from perdure.core.base_record import Json, new_id
from perdure.core.messages import TextBlock, ThinkingBlock, ToolCallBlock, Usage
from perdure.core.records.limits import Limits
from perdure.core.records.results import StopReason
from perdure.core.text import clip, utf8_size
from perdure.core.turns.chunks import CallChunk, ModelChunk, StopChunk, TextChunk, ThinkingChunk

_Content = TextChunk | ThinkingChunk | CallChunk
TurnBlock = TextBlock | ThinkingBlock | ToolCallBlock
_STOPPED = {
    "length": "The turn hit the model's output limit, so the input may be cut off. "
    "Call again with less output.",
    "refusal": "The turn ended in a refusal.",
}


@dataclass
class _Part:
    first: _Content
    id: str
    pieces: list[str] = field(default_factory=list)
    size: int = 0
    extras: Json | None = None


class Turn:
    def __init__(self, limits: Limits | None = None) -> None:
        self.usage = Usage()
        self._limits = limits or Limits()
        self._stop: StopReason | None = None
        self._parts: list[_Part] = []
        self._keyed: dict[object, _Part] = {}
        self._calls: dict[str, _Part] = {}

    @property
    def stop_reason(self) -> StopReason | None:
        """Why the turn, once it is over, is not a whole answer. Thinking alone is no answer."""
        texts = (part.pieces for part in self._parts if isinstance(part.first, TextChunk))
        is_empty = not self._calls and not any(piece.strip() for text in texts for piece in text)
        return self._stop or ("empty" if is_empty else None)

    def starts_call(self, chunk: CallChunk) -> bool:
        return self._find(chunk) is None

    def add(self, chunk: ModelChunk) -> list[ev.Event]:
        """Take a chunk, and return the events that announce it."""
        if isinstance(chunk, Usage):
            self.usage = chunk
            return []
        if isinstance(chunk, StopChunk):
            self._stop = chunk.reason
            return []
        events: list[ev.Event] = []
        part = self._find(chunk) or self._begin(chunk, events)
        if chunk.extras is not None:
            part.extras = chunk.extras
        if isinstance(chunk, CallChunk):
            part.size += utf8_size(chunk.input)
            if chunk.input and not self._is_oversized(part):
                part.pieces.append(chunk.input)
                events.append(ev.ToolCallDelta(tool_call_id=part.id, delta=chunk.input))
        elif chunk.text:
            start, delta, _ = _EVENT_TYPES[type(chunk)]
            if not part.pieces:
                events.append(ev.BlockStart(type=start, block_id=part.id))
            part.pieces.append(chunk.text)
            events.append(ev.BlockDelta(type=delta, block_id=part.id, delta=chunk.text))
        return events

    def end(self, *, interrupted: bool = False, cost: float | None = None) -> list[ev.Event]:
        """The events that end every block, and the model call."""
        events: list[ev.Event] = []
        for part in self._parts:
            if isinstance(part.first, CallChunk):
                events.append(ev.ToolCallEnd(tool_call_id=part.id))
            elif part.pieces:
                events.append(ev.BlockEnd(type=_EVENT_TYPES[type(part.first)][2], block_id=part.id))
        end = ev.ModelCallEnd(
            finished_reason="interrupted" if interrupted else "completed",
            stop_reason=None if interrupted else self.stop_reason,
            cost=cost,
            **dict(self.usage),
        )
        return [*events, end]

    def blocks(self) -> list[TurnBlock]:
        return [
            self._block(part)
            for part in self._parts
            if part.pieces or part.extras or isinstance(part.first, CallChunk)
        ]

    def flaw(self, call_id: str) -> str | None:
        """Why this call must not run, whatever its input looks like."""
        if self._is_oversized(part := self._calls[call_id]):
            return str(self._limits.exceeded("call_input_bytes", f"The input, {part.size} bytes,"))
        return _STOPPED[self._stop] if self._stop else None

    def _is_oversized(self, part: _Part) -> bool:
        return part.size > self._limits.call_input_bytes

    def _find(self, chunk: _Content) -> _Part | None:
        if chunk.key is not None:
            return self._keyed.get((type(chunk), chunk.key))
        if self._parts and not isinstance(chunk, CallChunk):
            last = self._parts[-1]
            if type(last.first) is type(chunk) and last.first.key is None:
                return last
        return None

    def _begin(self, chunk: _Content, events: list[ev.Event]) -> _Part:
        part = _Part(chunk, new_id())
        if isinstance(chunk, CallChunk):
            if len(self._calls) >= self._limits.calls_per_turn:
                raise self._limits.exceeded("calls_per_turn", "The number of calls in this turn")
            keep = is_usable_id(chunk.id) and chunk.id not in self._calls
            part.id = chunk.id if keep else f"call_{part.id[:20]}"
            self._calls[part.id] = part
            events.append(ev.ToolCallStart(tool_call_id=part.id, tool_call_name=_name(chunk)))
        self._parts.append(part)
        self._keyed[type(chunk), chunk.key] = part
        return part

    def _block(self, part: _Part) -> TurnBlock:
        text = "".join(part.pieces)
        if isinstance(part.first, CallChunk):
            input = text[:1000] if self._is_oversized(part) else text
            return ToolCallBlock(
                id=part.id, name=_name(part.first), input=input, extras=part.extras
            )
        if isinstance(part.first, ThinkingChunk):
            return ThinkingBlock(id=part.id, thinking=text, extras=part.extras)
        return TextBlock(id=part.id, text=text, extras=part.extras)


def is_usable_id(call_id: str) -> bool:
    return 0 < len(call_id) <= 64 and call_id.isascii() and call_id.isprintable()


def _name(chunk: CallChunk) -> str:
    return clip(chunk.name, 100)


_EVENT_TYPES: dict[type, tuple[str, str, str]] = {
    TextChunk: ("TEXT_BLOCK_START", "TEXT_BLOCK_DELTA", "TEXT_BLOCK_END"),
    ThinkingChunk: ("THINKING_BLOCK_START", "THINKING_BLOCK_DELTA", "THINKING_BLOCK_END"),
}
