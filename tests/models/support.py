"""Calls a model as the runtime does, and builds histories."""

import json
import struct
from dataclasses import dataclass

import pytest

from perdure.core.messages import DataBlock, Msg, ToolCallBlock, ToolResultBlock
from perdure.core.turns.model_turn import Turn
from perdure.models import ModelError, ModelRequest, StopChunk, ToolSchema, Usage

ADD = ToolSchema("add", "Add numbers.", {"type": "object", "properties": {"a": {"type": "number"}}})
HELLO = Msg(content="Hello")
streamed_or_not = pytest.mark.parametrize("stream", [True, False], ids=["stream", "whole"])


@dataclass
class Outcome:
    blocks: list
    usage: Usage
    stop: str | None

    @property
    def text(self):
        return "".join(block.text for block in self.blocks if block.type == "text")

    @property
    def thinking(self):
        return "".join(block.thinking for block in self.blocks if block.type == "thinking")

    @property
    def calls(self):
        return [block for block in self.blocks if block.type == "tool_call"]

    @property
    def answered(self):
        """The blocks, and a result for each call."""
        return [*self.blocks, *(result(call.id) for call in self.calls)]


def request_for(model, *messages, **fields):
    fields = {"system_prompt": "Be brief.", "tools": [ADD], **fields}
    return ModelRequest(model=model, messages=messages or [HELLO], **fields)


async def ask(model, *messages, **fields):
    turn, stop = Turn(), None
    async for chunk in model.generate(request_for(model, *messages, **fields)):
        turn.add(chunk)
        stop = chunk.reason if isinstance(chunk, StopChunk) else stop
    return Outcome(turn.blocks(), turn.usage, stop)


async def failure(model, *messages, **fields):
    with pytest.raises(ModelError) as caught:
        await ask(model, *messages, **fields)
    return caught.value


def assistant(*blocks):
    """An assistant message that has been through the store."""
    message = Msg(role="assistant", content=list(blocks))
    return Msg.model_validate(json.loads(json.dumps(message.dump(), sort_keys=True)))


def call(id="c1", input="{}", name="add"):
    return ToolCallBlock(id=id, name=name, input=input)


def result(id="c1", output="2", state="success"):
    return ToolResultBlock(id=id, name="add", output=output, state=state)


def png(width, height, name=None):
    """The header of an image, which is all that the servers look at."""
    head = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR" + struct.pack(">II", width, height)
    return DataBlock.from_bytes(head + bytes(height // 100), "image/png", name)
