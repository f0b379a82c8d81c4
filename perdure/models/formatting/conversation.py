"""Stored messages, arranged as the conversation that every provider accepts.

It begins and ends on the user's side, holds no blank text, and pairs each call with one result.
Appending to the messages only appends to it, which prompt caches and signed thinking rely on.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from perdure.core.base_record import Json
from perdure.core.messages import Block, Msg, ResultState, ToolCallBlock, ToolResultBlock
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


@dataclass(slots=True)
class Text:
    text: str
    extras: Json | None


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


Piece = Text | Thinking | SentCall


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
            turn.pieces.append(Text(clean(block.text), block.extras))
    if _trimmed(turn).pieces:
        yield turn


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
