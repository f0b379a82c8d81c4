"""What a `FakeProvider` can be told to do, and what it records."""

import json
from dataclasses import dataclass


@dataclass
class Call:
    """A tool call. A string `input` is sent as it is. The server makes up a missing `id`."""

    name: str
    input: dict | str | None = None
    id: str | None = None

    @property
    def arguments(self):
        return self.input if isinstance(self.input, str) else json.dumps(self.input or {})


@dataclass
class Answer:
    """A model turn. Text and thinking stream word by word; give a list to choose the deltas."""

    text: str | list = ""
    calls: list | tuple = ()
    thinking: str | list | None = None
    stop: str | None = None
    """`length`, `refusal`, or one of the API's own stop reasons."""
    usage: tuple = (10, 5)
    """Input tokens in all, output tokens, and optionally those read from and written to cache."""
    delay: float = 0
    """Seconds before each delta."""
    drop_after: int | None = None
    """Break the connection after this many deltas."""
    end_after: int | None = None
    """End the stream early, but cleanly, after this many deltas."""
    stall_after: int | None = None
    """Send only keep-alive comments after this many deltas, until `release()` or a hang-up."""


@dataclass
class HttpError:
    """An error in the API's own format, unless `body` replaces it."""

    status: int
    message: str = "Something went wrong."
    code: str | None = None
    headers: dict | None = None
    body: object = None


@dataclass
class Raw:
    """A 200: a list is a stream of events (a string in it is sent verbatim); else, the body."""

    content: list | dict | str
    content_type: str = "application/json"


@dataclass
class Request:
    """A request as it arrived. The properties read the same for all three APIs."""

    api: str
    path: str
    headers: dict
    body: dict
    connection: int
    """The client's port: equal for requests that share a connection."""

    @property
    def messages(self):
        return self.body.get("input") or self.body.get("messages") or []

    @property
    def system(self):
        first = [m["content"] for m in self.messages[:1] if m.get("role") == "system"]
        return self.body.get("system") or self.body.get("instructions") or "".join(first)

    @property
    def tools(self):
        return [tool.get("function", tool).get("name") for tool in self.body.get("tools", ())]

    def texts(self, role="user"):
        """The texts of one role, in order."""
        contents = [m.get("content") for m in self.messages if m.get("role") == role]
        return [text for content in contents for text in _texts(content)]

    @property
    def calls(self):
        """Every call in the history, with its input parsed."""
        calls = []
        for item in self._items():
            if item.get("type") == "tool_use":
                calls.append(Call(item["name"], item["input"], item["id"]))
            elif item.get("type") in ("function", "function_call"):
                function, call_id = item.get("function", item), item.get("call_id") or item["id"]
                calls.append(Call(function["name"], json.loads(function["arguments"]), call_id))
        return calls

    @property
    def results(self):
        """The text of every result in the history, by call id."""
        results = {}
        for item in self._items():
            if item.get("role") == "tool" or item.get("type") in _RESULT_TYPES:
                call_id = item.get("tool_call_id") or item.get("tool_use_id") or item["call_id"]
                results[call_id] = "".join(_texts(item.get("output", item.get("content"))))
        return results

    def _items(self):
        for message in self.messages:
            yield message
            yield from message.get("tool_calls", ())
            if isinstance(message.get("content"), list):
                yield from message["content"]


_RESULT_TYPES = ("tool_result", "function_call_output")


def _texts(content):
    if isinstance(content, str):
        return [content]
    return [part["text"] for part in content or () if "text" in part]
