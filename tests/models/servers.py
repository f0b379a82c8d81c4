"""A loopback server that speaks Chat Completions, Responses and Messages from one script.

    with FakeProvider(Answer(calls=[Call("add", {"a": 1})]), HttpError(503), "Done.") as server:
        agent = Agent("a", model=server.model("anthropic"), ...)  # or server.env, for a subprocess
        ...
        assert list(server.requests[-1].results.values()) == ["2"]

Each request takes the script's next step: an `Answer`, a string (a text answer), an `HttpError`,
or `Raw` events. A function of the `Request` returns one of those; as the last step it serves all
further requests. A request that the real API would reject gets a 400, takes no step, and is
listed in `rejections`; leaving the block then fails the test, unless `expect_rejections` is set.
"""

import json
import select
import threading
import time
import traceback
from collections import deque
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from perdure.models import AnthropicModel, OpenAIChatModel, OpenAIResponsesModel
from tests.models import dialects, rules
from tests.models.script import Answer, Call, HttpError, Raw, Request

__all__ = ["APIS", "KEY", "Answer", "Call", "FakeProvider", "HttpError", "Raw", "Request"]

MODELS = {
    "openai": OpenAIChatModel,
    "openai-responses": OpenAIResponsesModel,
    "anthropic": AnthropicModel,
}
APIS = tuple(MODELS)
KEY = "sk-loopback-0123456789"


class FakeProvider:
    def __init__(self, *script, expect_rejections=False):
        self.script = deque(script)
        self.requests = []
        self.rejections = []
        self.expect_rejections = expect_rejections
        self.stalled = threading.Event()
        """Set when a stream reaches its `stall_after`."""
        self.hung_up = threading.Event()
        """Set when a client closes a stalled stream."""
        self._released = threading.Event()
        self._lock = threading.Lock()
        self._paused = False
        self._http = _Server(("127.0.0.1", 0), _Handler)
        self._http.provider = self
        self.url = f"http://127.0.0.1:{self._http.server_port}"

    def __enter__(self):
        threading.Thread(target=self._http.serve_forever, args=(0.005,), daemon=True).start()
        return self

    def __exit__(self, error_type, *_):
        self.release()
        self._http.shutdown()
        self._http.server_close()
        assert error_type or self.expect_rejections or not self.rejections, self.rejections

    def add(self, *steps):
        self.script.extend(steps)

    def release(self):
        """Let stalled streams go on, now and from now on."""
        self._released.set()

    def base_url(self, api):
        return self.url if api == "anthropic" else f"{self.url}/v1"

    def model(self, api="openai", name="fake", **parameters):
        """An adapter that talks to this server. `api` is one of `APIS`."""
        return MODELS[api](name, **{"base_url": self.base_url(api), "api_key": KEY, **parameters})

    @property
    def env(self):
        """Variables that point model strings, such as `openai:fake`, at this server."""
        return {
            "OPENAI_BASE_URL": self.base_url("openai"),
            "OPENAI_API_KEY": KEY,
            "ANTHROPIC_BASE_URL": self.base_url("anthropic"),
            "ANTHROPIC_API_KEY": KEY,
        }

    def _step(self, request):
        with self._lock:
            self.requests.append(request)
            try:
                rules.check(request, self._paused)
                rules.need(self.script, "the script has no step left")
            except rules.Invalid as problem:
                self.rejections.append(str(problem))
                return HttpError(400, str(problem))
            stays = len(self.script) == 1 and callable(self.script[0])
            step = self.script[0] if stays else self.script.popleft()
        step = step(request) if callable(step) else step
        self._paused = isinstance(step, Answer | Raw) and "pause_turn" in repr(step)
        return Answer(step) if isinstance(step, str) else step


class _Server(ThreadingHTTPServer):
    request_queue_size = 512


class QuietHandler(BaseHTTPRequestHandler):
    """Logs nothing, and lets a client hang up."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def handle(self):
        try:
            super().handle()
        except ConnectionError:
            self.close_connection = True


class _Handler(QuietHandler):
    def do_POST(self):
        provider, request = self.server.provider, self._request()
        try:
            step = provider._step(request)
        except Exception:
            provider.rejections.append(traceback.format_exc())
            step = HttpError(400, provider.rejections[-1])
        if isinstance(step, HttpError):
            body = dialects.error_body(request.api, step) if step.body is None else step.body
            self._send(step.status, body, step.headers or {})
        elif isinstance(step, Raw) and isinstance(step.content, list):
            self._stream(step.content, Answer())
        elif isinstance(step, Raw):
            self._send(200, step.content, {"content-type": step.content_type})
        else:
            self._answer(step, request)

    def _request(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        path = self.path.partition("?")[0]
        endpoint = path.rpartition("/")[2]
        api = {"completions": "openai", "responses": "openai-responses"}.get(endpoint, "anthropic")
        headers = {name.lower(): value for name, value in self.headers.items()}
        return Request(api, self.path, headers, body, self.client_address[1])

    def _answer(self, answer, request):
        # Cloud clients move the model's name into the path.
        whole, events = dialects.RENDER[request.api](answer, {"model": "", **request.body})
        if request.body.get("stream"):
            self._stream(events, answer)
        elif answer.drop_after is not None:
            self.close_connection = True
        else:
            if answer.stall_after is not None:
                self._stall(ping=False)
            self._send(200, whole, {})

    def _head(self, status, headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()

    def _send(self, status, body, headers):
        data = (body if isinstance(body, str) else json.dumps(body)).encode()
        length = {"content-length": len(data)}
        self._head(status, {"content-type": "application/json", **length, **headers})
        self.wfile.write(data)

    def _stream(self, events, answer):
        self._head(200, {"content-type": "text/event-stream", "transfer-encoding": "chunked"})
        sent, stall_after = 0, answer.stall_after
        for event in events:
            if sent == answer.drop_after:
                self.close_connection = True
                return
            if sent == answer.end_after:
                break
            if sent == stall_after:
                self._stall(ping=True)
                stall_after = None
            if isinstance(event, dialects.Delta):
                sent += 1
                if answer.delay:
                    time.sleep(answer.delay)
            self._chunk(_frame(event))
        self._chunk("")

    def _chunk(self, text):
        data = text.encode()
        self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))

    def _stall(self, *, ping):
        provider = self.server.provider
        provider.stalled.set()
        try:
            while not provider._released.is_set():
                if select.select([self.connection], [], [], 0.02)[0]:
                    raise ConnectionResetError
                if ping:
                    self._chunk(": ping\n\n")
        except ConnectionError:
            provider.hung_up.set()
            raise


def _frame(event):
    if isinstance(event, str):
        return event
    name = f"event: {event['type']}\n" if "type" in event else ""
    return f"{name}data: {json.dumps(event)}\n\n"
