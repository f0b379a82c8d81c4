"""A thread as AG-UI messages. They have the same ids in snapshots and in streams."""

from collections.abc import Iterator
from typing import Any

from ag_ui import core as ag

from perdure.contracts.public import PendingCall
from perdure.core.messages import Block, DataBlock, Msg, ResultState, text_of
from perdure.core.safety.holds import EarlierCall
from perdure.core.text import clip
from perdure.gateway.chat import wording
from perdure.gateway.chat.thread import Thread, ThreadCall, ThreadTurn

WAITING = "waiting"
"""The type of the activity that stands for a call which someone else must answer."""
EFFECT = "effect"
"""The type of the activity for an effect that stands, though a rewind has dropped its call."""
_LONGEST_RESULT = 1_000_000
_PARTS: dict[str, Any] = {"image": ag.ImagePart, "audio": ag.AudioPart, "video": ag.VideoPart}


def messages_of(thread: Thread) -> Iterator[list[ag.Message]]:
    """The thread's messages, in groups that belong together, oldest first."""
    for item in [*thread.items, *thread.unread]:
        yield [_user_message(item)] if isinstance(item, Msg) else list(_turn_messages(item))
    yield list(map(_effect, thread.dropped))
    yield [_waiting(call) for call in thread.waiting_for_others]


def calls_id(turn: ThreadTurn) -> str:
    """The id of the message that holds a turn's calls."""
    return f"calls:{turn.calls[0].id}"


def waiting_id(call_id: str) -> str:
    return f"waiting:{call_id}"


def tool_message(call: ThreadCall) -> ag.ToolMessage:
    text = clip(call.result_text, _LONGEST_RESULT)
    error = None if call.state == ResultState.SUCCESS else text
    return ag.ToolMessage(id=f"result:{call.id}", tool_call_id=call.id, content=text, error=error)


def _effect(call: EarlierCall) -> ag.ActivityMessage:
    id = f"effect:{call.session}:{call.id}"
    return ag.ActivityMessage(id=id, activity_type=EFFECT, content=wording.effect(call))


def _waiting(call: PendingCall) -> ag.ActivityMessage:
    content = wording.waiting(call)
    return ag.ActivityMessage(id=waiting_id(call.id), activity_type=WAITING, content=content)


def _turn_messages(turn: ThreadTurn) -> Iterator[ag.Message]:
    for text in turn.texts:
        if text.pieces and text.is_reasoning:
            yield ag.ReasoningMessage(id=text.id, content=text.content)
        elif text.pieces:
            yield ag.AssistantMessage(id=text.id, content=text.content)
    if calls := [call for call in turn.calls if call.is_visible]:
        yield ag.AssistantMessage(id=calls_id(turn), tool_calls=list(map(_tool_call, calls)))
        yield from (tool_message(call) for call in calls if call.state)


def _tool_call(call: ThreadCall) -> ag.ToolCall:
    return ag.ToolCall(id=call.id, function=ag.FunctionCall(name=call.name, arguments=call.input))


def _user_message(message: Msg) -> ag.UserMessage:
    if not any(isinstance(block, DataBlock) for block in message.content):
        return ag.UserMessage(id=message.id, content=message.text)
    return ag.UserMessage(id=message.id, content=list(map(_part, message.content)))


def _part(block: Block) -> Any:
    if not isinstance(block, DataBlock):
        return ag.TextPart(text=text_of([block]))
    source = block.source
    kind = _PARTS.get(source.media_type.partition("/")[0], ag.DocumentPart)
    if source.url is None:
        return kind(source=ag.DataSource(value=source.data or "", mime_type=source.media_type))
    return kind(source=ag.UrlSource(value=source.url, mime_type=source.media_type))
