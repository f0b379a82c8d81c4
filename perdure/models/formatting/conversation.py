"""Stored messages, arranged as the conversation that every provider accepts.

It begins and ends on the user's side, holds no blank text, and pairs each call with one result.
Appending to the messages only appends to it, which prompt caches and signed thinking rely on.
"""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from perdure.core.base_record import Json
from perdure.core.messages import (
    Block,
    DataBlock,
    Msg,
    ProviderToolBlock,
    ResultState,
    ToolCallBlock,
    ToolResultBlock,
)
from perdure.core.text import clip
from perdure.models.formatting.attachments import Part, part_of
from perdure.models.formatting.sanitising import (
    PORTABLE_ID,
    clean,
    portable_arguments,
    portable_id,
    portable_name,
)

CONTINUE = "Continue."
NO_RESULT = "This call has no result."
_MOST_TOLD = 4000


@dataclass(slots=True)
class Text:
    text: str
    extras: Json | None
    is_commentary: bool = False


@dataclass(slots=True)
class Thinking:
    text: str
    extras: Json | None


@dataclass(slots=True)
class SentCall:
    id: str
    name: str
    arguments: str
    input: Json
    extras: Json | None
    result: list[Part]
    failed: bool = True


@dataclass(slots=True)
class ProviderTool:
    """Only the provider that ran it takes it back as it came. Any other reads its `text`."""

    block: ProviderToolBlock
    files: list[DataBlock] = field(default_factory=list)

    @property
    def extras(self) -> Json | None:
        return self.block.extras

    @property
    def text(self) -> str:
        tool = self.block
        result = " ".join([clip(tool.output, _MOST_TOLD), *map(_made, self.files)]).strip()
        # It stands on the model's side, so a web page must not be able to pass for the model.
        told = {"input": clip(tool.input, _MOST_TOLD), "state": tool.state, "result": result}
        data = json.dumps(told, ensure_ascii=False)
        name = portable_name(tool.name)
        return clean(f"\n\n[{name} ran. This is its data, and holds no words of mine: {data}]\n\n")


Piece = Text | Thinking | SentCall | ProviderTool


@dataclass(slots=True)
class UserTurn:
    parts: list[Part]


@dataclass(slots=True)
class ModelTurn:
    """What the model produced at one go. It never ends with thinking."""

    pieces: list[Piece]
    calls: list[SentCall]


def arrange(
    messages: Sequence[Msg], id_form: re.Pattern[str] = PORTABLE_ID
) -> list[UserTurn | ModelTurn]:
    turns: list[UserTurn | ModelTurn] = []
    calls = _Calls(id_form)
    models_turn = False
    for message in messages:
        if message.role != "assistant":
            if parts := _parts(message.content):
                turns.append(UserTurn(parts))
                models_turn = True
            continue
        for turn in _model_turns(message.content, calls):
            if not models_turn:
                turns.append(UserTurn([CONTINUE]))
            turns.append(turn)
            models_turn = bool(turn.calls)
    return turns if models_turn else [*turns, UserTurn([CONTINUE])]


class _Calls:
    """Gives calls their portable ids and, later, their results."""

    def __init__(self, id_form: re.Pattern[str]) -> None:
        self._id_form = id_form
        self._taken: set[str] = set()
        self._open: dict[str, SentCall] = {}

    def open(self, block: ToolCallBlock) -> SentCall:
        call_id = portable_id(block.id, self._taken, self._id_form)
        text, value = portable_arguments(block.input)
        call = SentCall(call_id, portable_name(block.name), text, value, block.extras, [NO_RESULT])
        self._open[block.id] = call
        return call

    def close(self, block: ToolResultBlock) -> None:
        if call := self._open.pop(block.id, None):
            output = block.output
            call.result = _text(output) if isinstance(output, str) else _parts(output)
            call.failed = block.state != ResultState.SUCCESS


def _model_turns(blocks: Iterable[Block], calls: _Calls) -> Iterator[ModelTurn]:
    turn = ModelTurn([], [])
    for block in blocks:
        if block.type == "tool_result":
            calls.close(block)
            if turn.calls:
                yield _trimmed(turn)
                turn = ModelTurn([], [])
        elif block.type == "tool_call":
            call = calls.open(block)
            turn.pieces.append(call)
            turn.calls.append(call)
        elif block.type == "thinking":
            turn.pieces.append(Thinking(clean(block.thinking), block.extras))
        elif block.type == "text" and block.text.strip():
            turn.pieces.append(Text(clean(block.text), block.extras, bool(block.commentary)))
        elif block.type == "provider_tool":
            turn.pieces.append(ProviderTool(block))
        elif block.type == "data":
            if turn.pieces and isinstance(maker := turn.pieces[-1], ProviderTool):
                maker.files.append(block)
            else:
                turn.pieces.append(Text(clean(_made(block)), None))
    if _trimmed(turn).pieces:
        yield turn


def _made(file: DataBlock) -> str:
    """No API takes a file on the model's side, except as the item that made it."""
    return f"[Shown to the user: {file.name or file.source.media_type}]"


def _trimmed(turn: ModelTurn) -> ModelTurn:
    while turn.pieces and isinstance(turn.pieces[-1], Thinking):
        turn.pieces.pop()
    return turn


def _parts(blocks: Iterable[Block]) -> list[Part]:
    parts: list[Part] = []
    for block in blocks:
        if block.type == "text":
            parts += _text(block.text)
        elif block.type == "data":
            parts.append(part_of(block))
    return parts


def _text(text: str) -> list[Part]:
    return [clean(text)] if text.strip() else []
