"""Responses in each API's own words, for the shapes that an `Answer` cannot have."""

from tests.models.servers import Raw

SEARCH = {"type": "server_tool_use", "id": "srv_1", "name": "web_search", "input": {"query": "x"}}
PAGE = {"type": "web_search_result", "url": "https://example.org/", "encrypted_content": "sealed"}
FOUND = {"type": "web_search_tool_result", "tool_use_id": "srv_1", "content": [PAGE]}
CODE = {"type": "server_tool_use", "id": "srv_2", "name": "code_execution", "input": {"code": "1"}}
RAN = {"type": "code_execution_tool_result", "tool_use_id": "srv_2", "content": {"stdout": "1"}}
USE = {"type": "tool_use", "id": "c1", "name": "add", "input": {"a": 1}}
WEB = {"type": "web_search_call", "id": "ws_1", "status": "completed", "action": {"type": "search"}}


def text(words, **fields):
    return {"type": "text", "text": words, **fields}


def message(*content, stream=True, usage=None, model=None, **ending):
    """Anthropic's. The stream opens with the input of its first inner request, 10 tokens."""
    usage = usage or {"input_tokens": 10, "output_tokens": 5}
    ending = {"stop_reason": "end_turn", **ending}
    if not stream:
        return Raw({"content": list(content), "usage": usage, "model": model, **ending})
    events = [{"type": "message_start", "message": {"model": model, "usage": {"input_tokens": 10}}}]
    for index, block in enumerate(content):
        events.append({"type": "content_block_start", "index": index, "content_block": block})
        events.append({"type": "content_block_stop", "index": index})
    events.append({"type": "message_delta", "delta": ending, "usage": usage})
    return Raw([*events, {"type": "message_stop"}])


def said(words, id="msg_1", annotations=(), **fields):
    content = [{"type": "output_text", "text": words, "annotations": list(annotations)}]
    return {"type": "message", "id": id, "role": "assistant", "content": content, **fields}


def response(*output, stream=True, done=None, **fields):
    """One of Responses. `done` lists the items that the stream finishes, in that order."""
    usage = {"input_tokens": 10, "output_tokens": 5}
    whole = {"status": "completed", "output": list(output), "usage": usage, **fields}
    if not stream:
        return Raw(whole)
    stages = [("added", at) for at in range(len(output))]
    stages += [("done", at) for at in (range(len(output)) if done is None else done)]
    events = [
        {"type": f"response.output_item.{stage}", "output_index": at, "item": output[at]}
        for stage, at in stages
    ]
    return Raw([*events, {"type": "response.completed", "response": whole}])


def chunk(finish_reason=None, **delta):
    return {"choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}]}


def completion(usage, **fields):
    return Raw([chunk("stop", content="Ok"), {"choices": [], "usage": usage, **fields}])
