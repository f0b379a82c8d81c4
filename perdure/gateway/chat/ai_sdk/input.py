"""Reading a request of the AI SDK."""

import re
from dataclasses import dataclass
from typing import Any

from perdure.core.errors import InputRefused
from perdure.core.messages import Block, DataBlock, DataSource, Msg, TextBlock
from perdure.gateway.chat.plans import Approval, ChatInput, Lenient, ToolOutput

PROTOCOL = "ai-sdk"
_DATA_URL = re.compile(r"data:[^,]*;base64,")


class UiApproval(Lenient):
    id: str
    approved: Any = None
    reason: str | None = None


class UiPart(Lenient):
    type: str
    id: str | None = None
    text: str | None = None
    state: str | None = None
    media_type: str | None = None
    filename: str | None = None
    url: str | None = None
    tool_call_id: str | None = None
    input: Any = None
    output: Any = None
    error_text: str | None = None
    provider_executed: bool | None = None
    approval: UiApproval | None = None

    @property
    def is_settled(self) -> bool:
        """Whether the part is a call with the result that the gateway gave it."""
        return bool(self.provider_executed) and (self.state or "").startswith("output-")


class UiMessage(Lenient):
    """`UIMessage`."""

    id: str
    role: str
    parts: list[UiPart]
    metadata: Any = None


class AiSdkRequest(Lenient):
    id: str
    messages: list[UiMessage]
    trigger: str = "submit-message"
    message_id: str | None = None


@dataclass(frozen=True)
class Continuation:
    """The assistant's message that a response must add to, as the client holds it."""

    message: UiMessage
    paused_at: str
    """The id of a call in the last turn that the client holds."""

    @property
    def open_calls(self) -> set[str]:
        parts = self.message.parts
        return {part.tool_call_id for part in parts if part.tool_call_id and not part.is_settled}


def read(request: AiSdkRequest, *, rewind: bool = False) -> ChatInput:
    last = _addressed(request)
    message, answering = None, last
    if last and last.role == "user":
        message = Msg(id=last.id, content=_blocks(last))
        answering = next((m for m in reversed(request.messages) if m.role == "assistant"), None)
    parts = answering.parts if answering else []
    return ChatInput(
        session=request.id,
        message=message,
        origin={"protocol": PROTOCOL},
        may_regenerate=request.trigger == "regenerate-message",
        seen=_message_ids(request) if rewind else None,
        approvals={
            part.approval.id.rpartition("@")[0]: Approval(
                part.approval.approved is True, part.approval.reason
            )
            for part in parts
            if part.approval and part.state == "approval-responded"
        },
        outputs={
            part.tool_call_id: output
            for part in parts
            if part.tool_call_id and (output := _output(part))
        },
    )


def continuation(request: AiSdkRequest) -> Continuation | None:
    """The client appends a response to the assistant's message that its request is about."""
    if (message := _addressed(request)) is None or message.role != "assistant":
        return None
    paused_at = message.metadata.get("pausedAt") if isinstance(message.metadata, dict) else None
    if not isinstance(paused_at, str):
        raise cannot_continue()
    return Continuation(message, paused_at)


def is_old(version: str | None) -> bool:
    """Whether a client may fail on `reset-step`, `tool-approval-response` or `steering-message`."""
    return version is not None and tuple(map(int, version.split("."))) < (7, 0, 163)


def cannot_continue() -> InputRefused:
    return InputRefused(
        "The last message did not end at a question of this chat, so there is no telling what it "
        "lacks. Call resumeStream to get it whole, or send a user's message.",
        code="not_paused",
    )


def _addressed(request: AiSdkRequest) -> UiMessage | None:
    named = (message for message in request.messages if message.id == request.message_id)
    return next(named, request.messages[-1]) if request.messages else None


def _message_ids(request: AiSdkRequest) -> set[str]:
    """A message that came from elsewhere in mid-reply is held as a part of the answer."""
    parts = (part for message in request.messages for part in message.parts)
    steering = (part.id for part in parts if part.id and part.type == "steering-message")
    return {*(message.id for message in request.messages), *steering}


def _blocks(message: UiMessage) -> list[Block]:
    blocks: list[Block] = []
    for part in message.parts:
        if part.type == "text" and part.text:
            blocks.append(TextBlock(text=part.text))
        elif part.type == "file" and part.url:
            prefix = _DATA_URL.match(part.url)
            where = {"data": part.url[prefix.end() :]} if prefix else {"url": part.url}
            source = DataSource(media_type=part.media_type or "application/octet-stream", **where)
            blocks.append(DataBlock(name=part.filename, source=source))
    return blocks


def _output(part: UiPart) -> ToolOutput | None:
    if part.provider_executed:
        return None
    if part.state == "output-error":
        return ToolOutput(part.error_text or "The tool failed.", is_error=True)
    return ToolOutput(part.output) if part.state == "output-available" else None
