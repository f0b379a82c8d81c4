"""OpenAI's Chat Completions API: the response, with the habits of compatible servers."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import groupby

from perdure.core.base_record import Json
from perdure.core.errors import ModelError
from perdure.core.turns.chunks import CallChunk, ModelChunk, StopChunk, ThinkingChunk
from perdure.models.formatting.provider_extras import Provenance
from perdure.models.http.response_reader import Reader, openai_usage

# Finish reasons, in OpenAI's words and in those that other servers pass on.
_GAVE_UP = ("error", "abort", "insufficient_system_resource", "malformed_function_call")
_CUT_OFF = ("length", "model_length", "max_tokens", "model_context_window_exceeded")
_REFUSED = ("content_filter", "refusal", "safety", "recitation", "prohibited_content", "sensitive")


@dataclass
class _Call:
    key: int
    index: int | None
    id: str = ""
    name: str = ""
    arguments: list[str] = field(default_factory=list)
    extras: Json | None = None

    def chunk(self, arguments: str) -> CallChunk:
        return CallChunk(self.name, arguments, self.id, self.key, self.extras)

    def is_continued_by(self, name: str, arguments: str) -> bool:
        """Where ids and indexes do not tell, a name may be repeated or begin another call."""
        if not name or not self.name:
            return True
        return name == self.name and not (arguments.lstrip().startswith("{") and self._is_whole())

    def _is_whole(self) -> bool:
        try:
            json.loads("".join(self.arguments))
        except (ValueError, RecursionError):
            return False
        return True


class ChatReader(Reader):
    def __init__(self, origin: Provenance) -> None:
        self._origin = origin
        self._calls: list[_Call] = []
        self._refused = False
        self._details: list[Json] = []

    def read_event(self, event: Json) -> Iterator[ModelChunk]:
        for choice in event.get("choices") or ():
            yield from self._delta(choice.get("delta") or {})
            if choice.get("finish_reason") and not self.complete:
                yield from self._finish(choice["finish_reason"])
        if usage := event.get("usage"):
            yield openai_usage(usage, "prompt_tokens", "completion_tokens")

    def read_whole(self, response: Json) -> Iterator[ModelChunk]:
        choice = response["choices"][0]
        calls = choice["message"].get("tool_calls") or ()
        numbered = [{**call, "index": index} for index, call in enumerate(calls)]
        delta = {**choice["message"], "tool_calls": numbered}
        whole = {"delta": delta, "finish_reason": choice.get("finish_reason") or "stop"}
        return self.read_event({"choices": [whole], "usage": response.get("usage")})

    def _delta(self, delta: Json) -> Iterator[ModelChunk]:
        # Some servers send the same reasoning under both names.
        name = "reasoning_content" if delta.get("reasoning_content") else "reasoning"
        if (thinking := delta.get(name)) and isinstance(thinking, str):
            yield ThinkingChunk(thinking, "thinking", self._origin.pack(field=name))
        if details := delta.get("reasoning_details"):
            if not self._details:  # this gives them their place, ahead of the text and the calls
                yield ThinkingChunk("", "details")
            self._details += details
        if content := delta.get("content"):
            yield from self._content(content)
        if refusal := delta.get("refusal"):
            self._refused = True
            yield self._text(refusal, "text")
        for call in delta.get("tool_calls") or ():
            yield from self._call_delta(call)

    def _content(self, content: str | list[Json]) -> Iterator[ModelChunk]:
        if isinstance(content, str):
            yield self._text(content, "text")
            return
        for part in content:  # Mistral's reasoning models send typed parts.
            if part["type"] == "text":
                yield self._text(part["text"], "text")
            elif part["type"] == "thinking":
                thinking = "".join(piece.get("text", "") for piece in part["thinking"])
                yield ThinkingChunk(thinking, "thinking")

    def _call_delta(self, delta: Json) -> Iterator[CallChunk]:
        function = delta.get("function") or {}
        call_id, name = str(delta.get("id") or ""), str(function.get("name") or "")
        arguments = function.get("arguments") or ""
        if not isinstance(arguments, str):
            arguments = json.dumps(arguments)
        extra_content = delta.get("extra_content")
        if not (call_id or name or arguments or extra_content):
            return
        call = self._latest(delta.get("index"), call_id)
        if call is None or not call.is_continued_by(name, arguments):
            call = _Call(len(self._calls), delta.get("index"))
            self._calls.append(call)
        announced = bool(call.name)
        call.id, call.name = call.id or call_id, call.name or name
        call.arguments.append(arguments)
        if extra_content:
            call.extras = self._origin.pack(extra_content=extra_content)
        if call.name:  # A call's first chunk must name it, so earlier arguments wait.
            yield call.chunk(arguments if announced else "".join(call.arguments))

    def _latest(self, index: int | None, call_id: str) -> _Call | None:
        for call in reversed(self._calls):
            if index in (None, call.index) and (not call.id or call_id in ("", call.id)):
                return call
        return None

    def _finish(self, stated: str) -> Iterator[ModelChunk]:
        reason = stated.rpartition(" ")[2].lower()  # Gemini says "content_filter: RECITATION"
        if reason in _GAVE_UP:
            raise ModelError(f"the server gave up on the response ({stated}).", retryable=True)
        self.complete = True
        for call in self._calls:
            if not call.name:
                yield call.chunk("".join(call.arguments))
        if self._details:
            yield ThinkingChunk("", "details", self._origin.pack(details=_joined(self._details)))
        if self._refused or reason in _REFUSED or stated.startswith("content_filter"):
            yield from self._refusal()
        elif reason in _CUT_OFF:
            yield StopChunk("length")


def _joined(deltas: list[Json]) -> list[Json]:
    """OpenRouter's `reasoning_details`. A stream splits their text, and it must go back whole."""
    details: list[Json] = []
    for (kind, _), group in groupby(deltas, lambda delta: (delta.get("type"), delta.get("index"))):
        parts = list(group)
        if name := {"reasoning.text": "text", "reasoning.summary": "summary"}.get(str(kind)):
            whole = parts[0] | {k: v for part in parts for k, v in part.items() if v}
            parts = [whole | {name: "".join(part.get(name) or "" for part in parts)}]
        details += parts
    return details
