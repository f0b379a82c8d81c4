"""One conversation, as each provider's SDK leaves it."""

from anthropic.types import TextBlock, ThinkingBlock, ToolUseBlock
from openai.types.chat import ChatCompletionMessage

from tests.models.support import png

PNG, PDF = png(10, 10).source.data, "JVBERi0xLjQK"


def user(content="Hello", **more):
    return {"role": "user", "content": content} | more


def assistant(content=None, *calls, **more):
    return {"role": "assistant", "content": content, "tool_calls": list(calls)} | more


def call(id="a", arguments="{}", name="pay"):
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


def result(id="a", content="paid"):
    return {"role": "tool", "tool_call_id": id, "content": content}


OPENAI = [
    user(
        [
            {"type": "text", "text": "Pay these."},
            {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{PNG}"}},
            {"type": "file", "file": {"filename": "bill.pdf", "file_data": PDF}},
        ]
    ),
    ChatCompletionMessage.model_validate(
        assistant(
            "On it.", call("a", '{"x": "1"}'), call("b:0", '{"x": "2"}'), reasoning_content="Hm."
        )
    ),
    result("b:0", "paid 2"),
    result("a", [{"type": "text", "text": "paid 1"}]),
    assistant("Both are paid."),
]
ANTHROPIC = [
    user(
        [
            {"type": "text", "text": "Pay these."},
            {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": PNG}},
            {
                "type": "document",
                "title": "bill.pdf",
                "source": {"type": "base64", "media_type": "application/pdf", "data": PDF},
            },
        ]
    ),
    {
        "role": "assistant",
        "content": [
            ThinkingBlock(type="thinking", thinking="Hm.", signature="sig"),
            TextBlock(type="text", text="On it."),
            ToolUseBlock(type="tool_use", id="a", name="pay", input={"x": "1"}),
            ToolUseBlock(type="tool_use", id="b:0", name="pay", input={"x": "2"}),
        ],
    },
    user(
        [
            {"type": "tool_result", "tool_use_id": "b:0", "content": "paid 2"},
            {"type": "tool_result", "tool_use_id": "a", "content": ["paid 1"]},
        ]
    ),
    {"role": "assistant", "content": "Both are paid."},
]
EXPORTS = {"openai": OPENAI, "anthropic": ANTHROPIC}
