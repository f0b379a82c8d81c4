"""What the real APIs answer with a 400, as far as their documentation and SDKs tell."""

import base64
import json
import re
import struct

from referencing import Resource
from referencing.jsonschema import DRAFT202012

from tests.models.dialects import sign, thinking_signature

_IMAGE_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp")


class Invalid(Exception):
    pass


def need(condition, message):
    if not condition:
        raise Invalid(message)


def check(request, paused=None):
    """Raise `Invalid` for a bad request. `paused`: the last response was a `pause_turn`."""
    body = request.body
    need(request.messages, "at least one message is required")
    need("\\u0000" not in json.dumps(body).replace("\\\\", ""), "a string holds a NUL")
    need(body.get("tools") != [], "tools is an empty array")
    for field in ("tool_choice", "parallel_tool_calls"):
        need(field not in body or "tools" in body, f"{field} is only allowed with tools")
    need(len(body.get("prompt_cache_key", "")) <= 64, "the cache key is too long")
    for tool in body.get("tools", ()):
        if tool.get("type", "function") == "function":
            _name(tool.get("function", tool)["name"])
            _schema(request.api, tool.get("function", tool))
    if request.api == "anthropic":
        _messages(body, paused)
    else:
        (_chat if request.api == "openai" else _responses)(body)


def _name(name):
    need(re.fullmatch(r"[A-Za-z0-9_-]{1,64}", name), f"invalid tool name {name!r}")


def _schema(api, tool):
    schema = tool.get("input_schema", tool.get("parameters"))
    invalid = f"Invalid schema for function {tool['name']!r}:"
    need(schema.get("type") == "object", f"{invalid} it must have type 'object'")
    need(not {"oneOf", "allOf", "anyOf"} & schema.keys(), f"{invalid} a union at the top level")
    for node in _nodes(Resource.from_contents(schema, DRAFT202012)):
        need(not isinstance(node.get("items"), list), f"{invalid} it must match draft 2020-12")
        if api != "anthropic":
            is_array = "array" in node.get("type", ())
            need("items" in node or not is_array, f"{invalid} array schema missing items")
            patterns = [node.get("pattern", ""), *node.get("patternProperties", ())]
            need(not any("\\p{" in pattern for pattern in patterns), f"{invalid} not a regex")


def _nodes(resource):
    if isinstance(resource.contents, dict):
        yield resource.contents
        for inner in resource.subresources():
            yield from _nodes(inner)


class _Pairs:
    def __init__(self):
        self.seen, self.open = set(), set()

    def call(self, call_id, name, value):
        need(re.fullmatch(r"[A-Za-z0-9_-]{1,40}", call_id), f"invalid call id {call_id!r}")
        need(call_id not in self.seen, f"duplicate call id {call_id!r}")
        need(isinstance(value, dict), "a call's arguments must be a JSON object")
        _name(name)
        self.seen.add(call_id)
        self.open.add(call_id)

    def result(self, call_id):
        need(call_id in self.open, f"result without a call: {call_id}")
        self.open.remove(call_id)

    def settle(self):
        need(not self.open, f"call without a result: {sorted(self.open)}")


def _parsed(arguments):
    try:
        return json.loads(arguments)
    except ValueError:
        return None


def _parts(content, allowed):
    for part in content if isinstance(content, list) else ():
        need(part["type"] in allowed, f"a part of type {part['type']} is not allowed here")


def _chat(body):
    need(body.get("stream") or "stream_options" not in body, "stream_options needs a stream")
    pairs = _Pairs()
    for message in body["messages"]:
        if message["role"] == "tool":
            _parts(message["content"], ["text"])
            pairs.result(message["tool_call_id"])
            continue
        pairs.settle()
        need(message.get("content") or message.get("tool_calls"), "a message is empty")
        _parts(message.get("content"), ["text", "image_url", "file"])
        for call in message.get("tool_calls", ()):
            pairs.call(call["id"], call["function"]["name"], _parsed(call["function"]["arguments"]))
        if body["model"].startswith("gemini-3") and "tool_calls" in message:
            signed = "extra_content" in message["tool_calls"][0]
            need(signed, "Function call is missing a thought_signature")
    pairs.settle()


def _responses(body):
    pairs, reasoning = _Pairs(), set()
    items = body["input"]
    for item, follower in zip(items, [*items[1:], {}], strict=True):
        kind, required = item.get("type", "message"), item.get("id", "").partition("_after_")[2]
        need(not required or required in reasoning, "item without its required reasoning item")
        if kind == "reasoning":
            need(follower.get("id", "").endswith(item["id"]), "reasoning without its follower")
            if body.get("store") is False:
                need("encrypted_content" in item, "item not found: nothing is stored")
                expected = sign(body["model"], item["id"])
                need(item["encrypted_content"] == expected, "encrypted content cannot be verified")
            reasoning.add(item["id"])
        elif kind == "function_call":
            pairs.call(item["call_id"], item["name"], _parsed(item["arguments"]))
        elif kind == "function_call_output":
            _parts(item["output"], ["input_text", "input_image", "input_file"])
            pairs.result(item["call_id"])
        elif item.get("role") == "user":
            _parts(item["content"], ["input_text", "input_image", "input_file"])
            pairs.settle()
        else:
            _parts(item.get("content"), ["output_text", "refusal"])
    pairs.settle()


def _messages(body, paused):
    messages, thinking = body["messages"], body.get("thinking", {})
    for field in ("temperature", "top_p", "top_k"):
        need(field not in body, f"{field}: extra inputs are not permitted")
    need(body.get("max_tokens", 0) > thinking.get("budget_tokens", 0), "max_tokens is too small")
    forced = body.get("tool_choice", {}).get("type") in ("any", "tool")
    need(not forced or thinking.get("type", "disabled") == "disabled", "forced while thinking")
    need(messages[0]["role"] == "user", "the first message must be the user's")
    need(paused or messages[-1]["role"] == "user", "a final assistant message is not supported")
    sides = list(_image_sides(messages))
    need(max(sides, default=0) <= 8000, "image dimensions exceed max allowed size: 8000 pixels")
    too_many = "image dimensions exceed max allowed size for many-image requests: 2000 pixels"
    need(len(sides) <= 20 or max(sides) <= 2000, too_many)
    pairs = _Pairs()
    for position, message in enumerate(messages):
        blocks = message["content"]
        blocks = [{"type": "text", "text": blocks}] if isinstance(blocks, str) else blocks
        need(blocks, "a message is empty")
        need(blocks[-1]["type"] != "thinking", "a message cannot end with thinking")
        if message["role"] == "assistant":
            pairs.settle()
        for block in blocks:
            if message["role"] == "user" and block["type"] != "tool_result":
                pairs.settle()
            if block["type"] == "thinking":
                need(block.get("signature"), "unsigned thinking")
                expected = thinking_signature(body, messages[:position], block["thinking"])
                need(block["signature"] == expected, "stale thinking: its prefix has changed")
            _block(block, pairs)
        if message["role"] == "user":
            pairs.settle()
    pairs.settle()


def _image_sides(parts):
    """The longer side of each image that has a PNG's header, and 0 for the others."""
    for part in parts if isinstance(parts, list) else ():
        if part.get("type") == "image":
            head = base64.b64decode(part["source"].get("data", "")[:32])
            yield max(struct.unpack(">II", head[16:24])) if head[12:16] == b"IHDR" else 0
        yield from _image_sides(part.get("content"))


def _block(block, pairs):
    match block["type"]:
        case "text":
            need(block["text"].strip(), "blank text block")
        case "image" if block["source"]["type"] == "base64":
            need(block["source"]["media_type"] in _IMAGE_TYPES, "unsupported image type")
        case "tool_use":
            pairs.call(block["id"], block["name"], block["input"])
        case "tool_result":
            pairs.result(block["tool_use_id"])
            need(block.get("content") or not block.get("is_error"), "an error result is empty")
            for inner in block["content"] if isinstance(block.get("content"), list) else ():
                _block(inner, pairs)
