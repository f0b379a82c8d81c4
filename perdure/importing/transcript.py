"""Arranging imported messages as Perdure stores a conversation.

All that the assistant does between two user messages is one message, made of turns. A turn is what
the model wrote at one go, and then one result for each of its calls.
"""

from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from perdure.core.base_record import Json, new_id
from perdure.core.errors import InputRefused
from perdure.core.messages import (
    Block,
    CallState,
    Msg,
    ResultState,
    TextBlock,
    ToolCallBlock,
    ToolResultBlock,
    blocks_of,
)
from perdure.core.passages import passage_of
from perdure.core.records.limits import Limits
from perdure.core.text import clip, utf8_size
from perdure.core.turns.model_turn import is_usable_id
from perdure.importing.fields import refusal

_TEXT_FIELDS = ("text", "thinking", "input", "output")


@dataclass
class _Turn:
    written: list[Block] = field(default_factory=list)
    results: list[ToolResultBlock] = field(default_factory=list)
    calls: int = 0
    size: int = 0


@dataclass
class _Message:
    head: Msg
    turns: list[_Turn]
    """A user's message has one turn."""
    unread: Json


class _OpenCall(NamedTuple):
    block: ToolCallBlock
    given_id: str
    turn: _Turn
    path: str


class Transcript:
    def __init__(self, limits: Limits, *, merges: bool) -> None:
        """`merges` says whether assistant messages that follow one another become one."""
        self._limits, self._merges = limits, merges
        self._messages: list[_Message] = []
        self._message_ids: set[str] = set()
        self._call_ids: set[str] = set()
        self._open: dict[tuple[str, str], deque[_OpenCall]] = {}
        self._unread_before_first: Json = {}

    def add(self, message: Msg, path: str) -> None:
        """A result goes to the turn of its call, whichever message it comes in."""
        self._limits.check_json([message.id, message.name, message.metadata], path)
        own: _Message | None = None
        for block in message.content:
            if block.type == "tool_result":
                self._answer(block, path)
                continue
            if own is None:
                own = self._message_for(message, path)
                block = _set_apart(block, own.turns[-1])
            if own.turns[-1].results:
                own.turns.append(_Turn())
            self._write(block, own.turns[-1], message.role, path)
        if own and message.id and message.id != own.head.id:
            own.unread[f"{path}.id"] = message.id

    def keep(self, unread: Json, path: str) -> None:
        """Put fields that have no other place in the metadata of the latest message."""
        self._limits.check_json(unread, f"the extra fields of {path}")
        (self._messages[-1].unread if self._messages else self._unread_before_first).update(unread)

    def finish(self) -> list[Msg]:
        for calls in self._open.values():
            raise _no_result(calls[0])
        return [_finished(message) for message in self._messages]

    def _message_for(self, message: Msg, path: str) -> _Message:
        last = self._messages[-1] if self._messages else None
        if self._merges and last and last.head.role == message.role == "assistant":
            if message.name not in (last.head.name, message.role):
                last.unread[f"{path}.name"] = message.name
            return last
        head = message if self._is_free(message.id) else message.but(id=new_id())
        self._message_ids.add(head.id)
        self._messages.append(_Message(head, [_Turn()], {} if last else self._unread_before_first))
        return self._messages[-1]

    def _is_free(self, message_id: str) -> bool:
        try:
            self._limits.check_id(message_id, "message id")
        except InputRefused:
            return False
        return message_id not in self._message_ids

    def _write(self, block: Block, turn: _Turn, role: str, path: str) -> None:
        if role == "user" and block.type not in ("text", "data"):
            raise refusal(
                path, f"is a user's, but has a {block.type} block. Give it the role assistant."
            )
        turn.size += self._size(block, path)
        limit = "message_bytes" if role == "user" else "turn_bytes"
        if turn.size > getattr(self._limits, limit):
            raise self._limits.exceeded(limit, f"The size of {path}")
        turn.written.append(self._call(block, turn, path) if block.type == "tool_call" else block)

    def _call(self, given: ToolCallBlock, turn: _Turn, path: str) -> ToolCallBlock:
        turn.calls += 1
        if turn.calls > self._limits.calls_per_turn:
            raise self._limits.exceeded("calls_per_turn", f"The number of calls in {path}")
        self._limits.check_json(given.input, f"a call's input in {path}", "call_input_bytes")
        calls = self._open.setdefault(_key(given), deque())
        # Some servers number the calls of each turn afresh, so this id no longer means the older.
        if calls and calls[0].turn is not turn:
            raise _no_result(calls[0])
        is_free = is_usable_id(given.id) and given.id not in self._call_ids
        id = given.id if is_free else f"call_{new_id()[:20]}"
        self._call_ids.add(id)
        block = given.but(id=id, state=CallState.FINISHED)
        calls.append(_OpenCall(block, given.id, turn, path))
        return block

    def _answer(self, result: ToolResultBlock, path: str) -> None:
        if not (calls := self._open.get(key := _key(result))):
            raise refusal(
                path,
                f"has a result for {clip(result.id or result.name, 80)!r}, but no earlier call "
                "waits for it. Give each call one result, after it and under its id.",
            )
        if result.state == ResultState.RUNNING:
            raise _no_result(calls[0])
        self._limits.check_parts(len(blocks_of(result.output)), f"a result in {path}")
        self._limits.check_json(result.metadata, f"a result's metadata in {path}")
        size = sum(self._size(block, path) for block in blocks_of(result.output))
        if size > self._limits.tool_output_bytes:
            raise self._limits.exceeded("tool_output_bytes", f"The size of a result in {path}")
        call = calls.popleft()
        if not calls:
            del self._open[key]
        call.turn.results.append(result.but(id=call.block.id, name=call.block.name))

    def _size(self, block: Block, path: str) -> int:
        if block.type == "data":
            return utf8_size(block.source.data or block.source.url or "")
        self._limits.check_json(getattr(block, "extras", None), f"a block's extras in {path}")
        citations = (block.citations or ()) if block.type == "text" else ()
        self._limits.check_parts(len(citations), f"the citations in {path}")
        cited = (text or "" for one in citations for text in (one.title, one.url, one.quote))
        return sum(map(utf8_size, (*cited, *(getattr(block, key, "") for key in _TEXT_FIELDS))))


def _key(block: ToolCallBlock | ToolResultBlock) -> tuple[str, str]:
    """Where there are no ids, as with `function_call`, a result belongs to the call of its name."""
    return ("id", block.id) if block.id else ("name", block.name)


def _set_apart(first: Block, turn: _Turn) -> Block:
    """The texts of a turn are read as one, so two messages would run into each other."""
    follows_text = not turn.results and any(block.type == "text" for block in turn.written[-1:])
    if not (follows_text and first.type == "text"):
        return first
    apart = passage_of([TextBlock(text="\n\n"), first])  # which moves the spans of its citations
    return first.but(text=apart.text, citations=apart.citations)


def _no_result(call: _OpenCall) -> InputRefused:
    named = f"{clip(call.block.name, 80)} {clip(call.given_id, 80)}".strip()
    return refusal(
        call.path,
        f"has the call {named!r}, which has no result. Add one, even if it only says that the "
        "outcome is unknown, or leave the call out.",
    )


def _finished(message: _Message) -> Msg:
    head = message.head
    content = [block for turn in message.turns for block in (*turn.written, *turn.results)]
    metadata = head.metadata | ({"imported": message.unread} if message.unread else {})
    finished_at = head.finished_at or (head.created_at if head.role == "assistant" else None)
    return head.but(content=content, metadata=metadata, finished_at=finished_at)
