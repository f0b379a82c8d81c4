"""A loopback server that speaks Gemini's API and Bedrock's Converse, for their real SDKs.

Each request takes the script's next step: a `Said`, a string (a text answer) or a `Refused`. A
request that breaks a rule of the real API gets a 400, and fails the test when the block is left.
"""

import json
import re
import select
import struct
import threading
import zlib
from collections import deque
from dataclasses import dataclass, field
from http.server import ThreadingHTTPServer

from tests.models.servers import QuietHandler

NAMES = {"google": "gemini-3.8-flash", "bedrock": "us.anthropic.claude-sonnet-4-5-20250929-v1:0"}
KEY = "loopback-key-0123456789"
SIGNATURE = "c2lnbmVk"
_UNSIGNED = "c2tpcF90aG91Z2h0X3NpZ25hdHVyZV92YWxpZGF0b3I="


@dataclass
class Said:
    """A turn. Its parts are in the provider's own form; `text`, `thought` and `use` make them."""

    parts: list
    stop: str | None = None
    usage: dict = field(default_factory=dict)
    candidate: dict = field(default_factory=dict)
    """More fields of Gemini's last candidate."""
    cut: str | None = None
    """Before its ending, the stream will `end` cleanly, `drop` or `stall`."""
    error: tuple | None = None
    """A status, a code and a message that come in place of the stream's ending."""


@dataclass
class Refused:
    status: int
    code: str = ""
    message: str = "Something went wrong."
    details: list = field(default_factory=list)
    headers: dict = field(default_factory=dict)


@dataclass
class Whole:
    """A 200 with this body, or with none the connection is closed."""

    body: object = None


def text(words):
    return {"text": words}


def thought(cloud, words):
    if cloud == "google":
        return {"text": words, "thought": True}
    return {"reasoningContent": {"reasoningText": {"text": words, "signature": SIGNATURE}}}


def use(cloud, name="add", input=None, id="c1"):
    if cloud == "google":
        call = {"id": id, "name": name, "args": input or {}}
        return {"functionCall": call, "thoughtSignature": SIGNATURE}
    return {"toolUse": {"toolUseId": id, "name": name, "input": input or {}}}


class FakeCloud(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.script, self.requests, self.headers, self.broken_rules = deque(), [], [], []
        self.stalls, self.hang_ups = [], []
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.is_over = False

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.005,), daemon=True).start()
        return self

    def __exit__(self, error_type, *_):
        self.is_over = True
        self.shutdown()
        self.server_close()
        assert not self.broken_rules

    def add(self, *steps):
        self.script.extend(Said([text(s)]) if isinstance(s, str) else s for s in steps)

    @property
    def env(self):
        """With these, the SDKs find their credentials at once and reach no other address."""
        return {
            "GOOGLE_API_KEY": KEY,
            "GOOGLE_GEMINI_BASE_URL": self.url,
            "GOOGLE_VERTEX_BASE_URL": self.url,
            "NO_GCE_CHECK": "true",
            "AWS_ENDPOINT_URL": self.url,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_ACCESS_KEY_ID": "loopback",
            "AWS_SECRET_ACCESS_KEY": f"aws-{KEY[::-1]}",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": "/dev/null",
            "AWS_SHARED_CREDENTIALS_FILE": "/dev/null",
            "BOTO_CONFIG": "/dev/null",
            "NO_PROXY": "127.0.0.1",
        }


class _Handler(QuietHandler):
    def do_GET(self):
        self.server.broken_rules.append(f"{self.path} was fetched")
        self._send(404, {})

    def do_POST(self):
        server, is_google = self.server, "/models/" in self.path
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        server.requests.append(body)
        server.headers.append(self.headers)
        try:
            (_check_gemini if is_google else _check_converse)(body)
            step = server.script.popleft()
        except (AssertionError, LookupError) as problem:
            server.broken_rules.append(repr(problem))
            step = Refused(400, message=repr(problem))
        if isinstance(step, Whole):
            self.close_connection = True
            if step.body is not None:
                self._send(200, step.body)
        elif isinstance(step, Refused):
            error = _gemini_error(step.status, step.code, step.message, step.details)
            headers = {"x-amzn-errortype": step.code, **step.headers}
            self._send(step.status, error if is_google else {"message": step.message}, headers)
        elif "stream" in self.path.lower():
            self._stream(step, *(_gemini_events if is_google else _converse_events)(step))
        else:
            self._send(200, _gemini(step, step.parts) if is_google else _converse(step))

    def _head(self, status, headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()

    def _send(self, status, body, headers=None):
        data = (body if isinstance(body, str) else json.dumps(body)).encode()
        self._head(status, {"content-length": len(data), **(headers or {})})
        self.wfile.write(data)

    def _stream(self, step, events, ending):
        self._head(200, {"transfer-encoding": "chunked"})
        for data in events if step.cut else events + ending:
            self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))
        if step.cut == "stall":
            self.server.stalls.append(self)
            while not (self.server.is_over or select.select([self.connection], [], [], 0.1)[0]):
                pass
            self.server.hang_ups.append(self)
        if step.cut in ("drop", "stall"):
            self.close_connection = True
        else:
            self.wfile.write(b"0\r\n\r\n")


def _check_gemini(body):
    contents = body["contents"]
    assert contents[0]["role"] == contents[-1]["role"] == "user"
    for content, following in zip(contents, [*contents[1:], None], strict=True):
        if calls := [part for part in content["parts"] if "functionCall" in part]:
            assert calls[0]["thoughtSignature"] in (SIGNATURE, _UNSIGNED), "a call is unsigned"
            results = [part["functionResponse"]["id"] for part in following["parts"]]
            assert results == [call["functionCall"]["id"] for call in calls]


def _check_converse(body):
    open_ids = []
    for at, message in enumerate(body["messages"]):
        assert message["role"] == ("assistant" if at % 2 else "user"), "roles must alternate"
        blocks = message["content"]
        results = [block["toolResult"] for block in blocks if "toolResult" in block]
        assert [result["toolUseId"] for result in results] == open_ids
        open_ids = [block["toolUse"]["toolUseId"] for block in blocks if "toolUse" in block]
        assert all(re.fullmatch(r"[\w-]{1,64}", id, re.ASCII) for id in open_ids)
        assert not open_ids or body["toolConfig"]["tools"], "calls need a toolConfig"
        for block in [*blocks, *(inner for result in results for inner in result["content"])]:
            assert block.get("text", "x").strip(), "a text is blank"
            if "reasoningContent" in block:
                assert block["reasoningContent"]["reasoningText"]["signature"] == SIGNATURE
    assert message["role"] == "user"


def _gemini_error(status, code, message, details=()):
    return {"error": {"code": status, "message": message, "status": code, "details": details}}


def _gemini(step, parts, is_last=True):
    candidate, usage = {"content": {"role": "model", "parts": parts}}, {"promptTokenCount": 1000}
    if is_last:
        candidate |= {"finishReason": step.stop or "STOP", **step.candidate}
        usage |= {"candidatesTokenCount": 100, **step.usage}
    return {"candidates": [candidate], "usageMetadata": usage, "modelVersion": NAMES["google"]}


def _gemini_events(step):
    events = [_gemini(step, [part], is_last=False) for part in step.parts]
    events.append(_gemini_error(*step.error) if step.error else _gemini(step, []))
    *frames, ending = [f"data: {json.dumps(event)}\n\n".encode() for event in events]
    return frames, [ending]


def _converse(step):
    usual = "tool_use" if any("toolUse" in part for part in step.parts) else "end_turn"
    return {
        "output": {"message": {"role": "assistant", "content": step.parts}},
        "stopReason": step.stop or usual,
        "usage": {"inputTokens": 1000, "outputTokens": 100, "totalTokens": 1100, **step.usage},
    }


def _converse_events(step):
    frames, whole = [_frame("messageStart", {"role": "assistant"})], _converse(step)
    for index, part in enumerate(step.parts):
        at, deltas = {"contentBlockIndex": index}, [part]
        if call := part.get("toolUse"):
            start = {"toolUse": {"toolUseId": call["toolUseId"], "name": call["name"]}}
            frames.append(_frame("contentBlockStart", at | {"start": start}))
            input = json.dumps(call["input"])
            deltas = [{"toolUse": {"input": piece}} for piece in (input[:3], input[3:])]
        elif "reasoningContent" in part:
            fields = part["reasoningContent"]["reasoningText"]
            deltas = [{"reasoningContent": {name: value}} for name, value in fields.items()]
        frames += [_frame("contentBlockDelta", at | {"delta": delta}) for delta in deltas]
        frames.append(_frame("contentBlockStop", at))
    if step.error:
        return frames, [_frame(step.error[1], {"message": step.error[2]}, "exception")]
    stop = _frame("messageStop", {"stopReason": whole["stopReason"]})
    return frames, [stop, _frame("metadata", {"usage": whole["usage"]})]


def _frame(name, payload, kind="event"):
    """One message of AWS's binary event stream."""
    headers = b"".join(
        struct.pack(f">B{len(key)}sBH", len(key), key.encode(), 7, len(value)) + value.encode()
        for key, value in {":message-type": kind, f":{kind}-type": name}.items()
    )
    data = json.dumps(payload).encode()
    prelude = struct.pack(">II", 16 + len(headers) + len(data), len(headers))
    message = prelude + struct.pack(">I", zlib.crc32(prelude)) + headers + data
    return message + struct.pack(">I", zlib.crc32(message))
