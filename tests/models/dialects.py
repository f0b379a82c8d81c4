"""An `Answer` in each API's words: as a whole response, and as the events of a stream."""

import hashlib
import json
import re
from uuid import uuid4


class Delta(dict):
    """An event that carries content. Scripted faults count these."""


def deltas(text):
    return text if isinstance(text, list) else re.findall(r"\S+\s*|\s+", text or "")


def halves(text):
    return [half for half in (text[: len(text) // 2], text[len(text) // 2 :]) if half]


def joined(text):
    return "".join(text or "")


def new_id(prefix):
    return f"{prefix}_{uuid4().hex[:16]}"


def sign(*values):
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()


def thinking_signature(body, earlier_messages, thinking):
    """Binds thinking to the model, system prompt, tools and earlier messages."""
    return sign(body["model"], body.get("system"), body.get("tools"), earlier_messages, thinking)


def _openai_usage(usage, input_name, output_name):
    spent, made, read, written = (*usage, 0, 0)[:4]
    details = {"cached_tokens": read, "cache_write_tokens": written}
    return {input_name: spent, output_name: made, f"{input_name}_details": details}


def chat(answer, body):
    text_field = "refusal" if answer.stop == "refusal" else "content"
    calls = [
        {
            "id": new_id("call") if call.id is None else call.id,
            "type": "function",
            "function": {"name": call.name, "arguments": call.arguments},
        }
        for call in answer.calls
    ]
    message = {"role": "assistant", "content": None, text_field: joined(answer.text) or None}
    message |= {"reasoning_content": joined(answer.thinking)} if answer.thinking else {}
    message |= {"tool_calls": calls} if calls else {}
    reason = answer.stop or ("tool_calls" if calls else "stop")
    if reason == "refusal":
        reason = "stop" if answer.text else "content_filter"
    usage = _openai_usage(answer.usage, "prompt_tokens", "completion_tokens")
    head = {"id": new_id("chatcmpl"), "created": 1, "model": body["model"]}

    def chunk(delta, finish_reason=None):
        choice = {"index": 0, "delta": delta, "finish_reason": finish_reason}
        return {**head, "object": "chat.completion.chunk", "choices": [choice]}

    def events():
        yield chunk({"role": "assistant", "content": ""})
        yield from (Delta(chunk({"reasoning_content": d})) for d in deltas(answer.thinking))
        yield from (Delta(chunk({text_field: d})) for d in deltas(answer.text))
        for index, call in enumerate(calls):
            function = call["function"]
            start = {**call, "index": index, "function": {**function, "arguments": ""}}
            yield chunk({"tool_calls": [start]})
            for half in halves(function["arguments"]):
                more = {"index": index, "function": {"arguments": half}}
                yield Delta(chunk({"tool_calls": [more]}))
        yield chunk({}, reason)
        if body.get("stream_options", {}).get("include_usage"):
            yield {**chunk({}), "choices": [], "usage": usage}
        yield "data: [DONE]\n\n"

    choice = {"index": 0, "message": message, "finish_reason": reason}
    return {**head, "object": "chat.completion", "choices": [choice], "usage": usage}, events()


def _response_items(answer, body):
    """Each output item, with the name of its delta events and their texts."""
    # An item's id names the reasoning before it, so that the rules need no memory.
    reasoning_id = new_id("rs") if answer.thinking is not None else None
    suffix = f"_after_{reasoning_id}" if reasoning_id else ""
    if reasoning_id:
        summary = [{"type": "summary_text", "text": joined(answer.thinking)}]
        item = {"type": "reasoning", "id": reasoning_id, "summary": summary}
        item["encrypted_content"] = sign(body["model"], reasoning_id)
        yield item, "reasoning_summary_text", deltas(answer.thinking)
    if answer.text:
        part = {"type": "output_text", "text": joined(answer.text), "annotations": []}
        if answer.stop == "refusal":
            part = {"type": "refusal", "refusal": joined(answer.text)}
        item = {"type": "message", "id": new_id("msg") + suffix, "role": "assistant"}
        item |= {"status": "completed", "phase": "commentary" if answer.calls else "final_answer"}
        yield {**item, "content": [part]}, part["type"], deltas(answer.text)
    for call in answer.calls:
        item = {"type": "function_call", "id": new_id("fc") + suffix, "status": "completed"}
        item |= {"call_id": new_id("call") if call.id is None else call.id, "name": call.name}
        item["arguments"] = call.arguments
        yield item, "function_call_arguments", halves(call.arguments)


def responses(answer, body):
    items = list(_response_items(answer, body))
    reasons = {"length": "max_output_tokens", "refusal": None if answer.text else "content_filter"}
    reason = reasons.get(answer.stop, answer.stop)
    whole = {
        "id": new_id("resp"),
        "object": "response",
        "model": body["model"],
        "status": "incomplete" if reason else "completed",
        "error": None,
        "incomplete_details": reason and {"reason": reason},
        "output": [item for item, _, _ in items],
        "usage": _openai_usage(answer.usage, "input_tokens", "output_tokens"),
    }
    blank = {"summary": [], "content": [], "arguments": "", "encrypted_content": "partial"}

    def events():
        opening = {**whole, "status": "in_progress", "output": [], "usage": None}
        yield {"type": "response.created", "response": opening}
        for index, (item, kind, texts) in enumerate(items):
            start = {name: blank.get(name, value) for name, value in item.items()}
            yield {"type": "response.output_item.added", "output_index": index, "item": start}
            place = {"output_index": index, "item_id": item["id"]}
            yield from (Delta(type=f"response.{kind}.delta", delta=d, **place) for d in texts)
            yield {"type": "response.output_item.done", "output_index": index, "item": item}
        yield {"type": f"response.{whole['status']}", "response": whole}

    return whole, events()


def _message_blocks(answer, body):
    """Each content block, with how it starts and its deltas."""
    if answer.thinking is not None:
        text = joined(answer.thinking)
        signature = thinking_signature(body, body["messages"], text)
        block = {"type": "thinking", "thinking": text, "signature": signature}
        parts = [{"type": "thinking_delta", "thinking": d} for d in deltas(answer.thinking)]
        signed = {"type": "signature_delta", "signature": signature}
        yield block, {"thinking": "", "signature": ""}, [*parts, signed]
    if answer.text:
        parts = [{"type": "text_delta", "text": d} for d in deltas(answer.text)]
        yield {"type": "text", "text": joined(answer.text)}, {"text": ""}, parts
    for call in answer.calls:
        try:
            value = json.loads(call.arguments)
        except ValueError:
            value = {}
        call_id = new_id("toolu") if call.id is None else call.id
        block = {"type": "tool_use", "id": call_id, "name": call.name, "input": value}
        parts = [{"type": "input_json_delta", "partial_json": d} for d in halves(call.arguments)]
        yield {**block, "caller": {"type": "direct"}}, {"input": {}}, parts


def messages(answer, body):
    blocks = list(_message_blocks(answer, body))
    spent, made, read, written = (*answer.usage, 0, 0)[:4]
    usage = {"input_tokens": spent - read - written, "output_tokens": made}
    usage |= {"cache_read_input_tokens": read, "cache_creation_input_tokens": written}
    reason = "max_tokens" if answer.stop == "length" else answer.stop
    ending = {"stop_reason": reason or ("tool_use" if answer.calls else "end_turn")}
    head = {"id": new_id("msg"), "type": "message", "role": "assistant", "model": body["model"]}

    def events():
        opening = {**head, "content": [], "usage": {**usage, "output_tokens": 1}}
        yield {"type": "message_start", "message": opening}
        yield {"type": "ping"}
        for index, (block, blank, parts) in enumerate(blocks):
            yield {"type": "content_block_start", "index": index, "content_block": block | blank}
            yield from (Delta(type="content_block_delta", index=index, delta=p) for p in parts)
            yield {"type": "content_block_stop", "index": index}
        yield {"type": "message_delta", "delta": ending, "usage": {"output_tokens": made}}
        yield {"type": "message_stop"}

    content = [block for block, _, _ in blocks]
    return {**head, **ending, "content": content, "usage": usage}, events()


RENDER = {"openai": chat, "openai-responses": responses, "anthropic": messages}
_ERROR_TYPES = {
    400: "invalid_request_error",
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
    529: "overloaded_error",
}


def error_body(api, error):
    fields = {"type": _ERROR_TYPES.get(error.status, "api_error"), "message": error.message}
    if api != "anthropic":
        return {"error": {**fields, "code": error.code, "param": None}}
    details = {"details": {"error_code": error.code}} if error.code else {}
    return {"type": "error", "error": {**fields, **details}}
