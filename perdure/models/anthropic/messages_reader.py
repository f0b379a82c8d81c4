"""Anthropic's Messages API: the response."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field

from perdure.core.base_record import Json
from perdure.core.errors import ModelError
from perdure.core.messages import Usage
from perdure.core.turns.chunks import CallChunk, ModelChunk, StopChunk, ThinkingChunk
from perdure.models.anthropic.thinking_validity import Prefix
from perdure.models.formatting.provider_extras import Provenance
from perdure.models.formatting.sanitising import clean_json, portable_arguments
from perdure.models.http.response_reader import Reader

MAX_PAUSES = 8
_DELTA_FIELDS = {
    "text_delta": "text",
    "thinking_delta": "thinking",
    "input_json_delta": "partial_json",
}


@dataclass
class _Block:
    key: int
    fields: Json
    streamed: list[str] = field(default_factory=list)

    def whole(self) -> Json:
        """The finished block, as a later request holds it."""
        fields, kind, text = self.fields, self.fields["type"], "".join(self.streamed)
        if kind == "text":
            cited = {"citations": fields["citations"]} if fields.get("citations") else {}
            return {"type": kind, "text": text, **cited}
        if kind == "thinking":
            return {"type": kind, "thinking": text, "signature": fields.get("signature")}
        if kind == "tool_use":
            fields = {"type": kind, "id": fields.get("id"), "name": fields.get("name"), "input": {}}
        return {**fields, "input": portable_arguments(text)[1]} if text else fields


class MessagesReader(Reader):
    """Blocks of the provider's own tools are kept as thinking with no text."""

    def __init__(self, origin: Provenance, prefix: Prefix) -> None:
        self._origin = origin
        self._prefix = prefix
        self._open: dict[int, _Block] = {}
        self._started = 0
        self._content: list[Json] = []
        self._ending: Json = {}
        self._counts: dict[str, int] = {}
        self._earlier_usage = Usage()
        self._pauses = 0

    def read_event(self, event: Json) -> Iterator[ModelChunk]:
        match event.get("type"):
            case "content_block_delta":
                yield from self._delta(self._open[event["index"]], event["delta"])
            case "content_block_start":
                yield from self._start(event["index"], event["content_block"])
            case "content_block_stop":
                yield from self._stop(event["index"])
            case "message_start":
                yield self._usage(event["message"].get("usage"))
            case "message_delta":
                self._ending |= {name: value for name, value in event["delta"].items() if value}
                yield self._usage(event.get("usage"))
            case "message_stop":
                yield from self._finish()

    def read_whole(self, response: Json) -> Iterator[ModelChunk]:
        for index, fields in enumerate(response["content"]):
            yield from self._start(index, fields)
            yield from self._stop(index)
        self._ending = response
        yield self._usage(response.get("usage"))
        yield from self._finish()

    def follow_up(self, body: Json) -> Json | None:
        if self._ending.get("stop_reason") != "pause_turn" or self._pauses == MAX_PAUSES:
            return None
        messages = list(body["messages"])
        if messages[-1]["role"] == "assistant":
            messages.pop()  # The content holds the earlier pauses too.
        if self._content:
            messages.append({"role": "assistant", "content": clean_json(self._content)})
        self._earlier_usage = self._usage(None)
        self._counts, self._ending, self.complete = {}, {}, False
        self._pauses += 1
        return {**body, "messages": messages}

    def _start(self, index: int, fields: Json) -> Iterator[ModelChunk]:
        block = self._open[index] = _Block(self._started, dict(fields))
        self._started += 1
        if fields["type"] == "tool_use":
            yield from self._write(block, "")
        elif fields["type"] in ("text", "thinking") and fields.get(fields["type"]):
            yield from self._write(block, fields[fields["type"]])

    def _delta(self, block: _Block, delta: Json) -> Iterator[ModelChunk]:
        fields = block.fields
        if name := _DELTA_FIELDS.get(delta["type"]):
            yield from self._write(block, delta[name])
        elif delta["type"] == "signature_delta":
            fields["signature"] = (fields.get("signature") or "") + delta["signature"]
        elif delta["type"] == "citations_delta":
            fields["citations"] = [*(fields.get("citations") or ()), delta["citation"]]

    def _write(self, block: _Block, text: str) -> Iterator[ModelChunk]:
        block.streamed.append(text)
        fields = block.fields
        if fields["type"] == "text":
            yield self._text(text, block.key)
        elif fields["type"] == "thinking":
            yield ThinkingChunk(text, block.key)
        elif fields["type"] == "tool_use":
            yield CallChunk(fields.get("name") or "", text, fields.get("id") or "", block.key)

    def _stop(self, index: int) -> Iterator[ModelChunk]:
        block = self._open.pop(index)
        kind = block.fields["type"]
        # An empty input stays empty: it may have been cut off before it began.
        if kind == "tool_use" and block.fields.get("input") and not any(block.streamed):
            yield from self._write(block, json.dumps(block.fields["input"], ensure_ascii=False))
        whole = block.whole()
        if kind == "text" and not whole["text"].strip():
            return
        if kind == "thinking" and not whole["signature"]:
            return
        if "citations" in whole and kind == "text":
            yield self._text("", block.key, self._extras(whole))
        elif kind not in ("text", "tool_use"):
            yield ThinkingChunk("", block.key, self._extras(whole))
        self._content.append(whole)
        self._prefix.add(whole)

    def _extras(self, whole: Json) -> Json:
        kept = dict(whole)
        if whole["type"] in ("text", "thinking"):
            del kept[whole["type"]]
        return self._origin.pack(block=kept, seal=self._prefix.seal(whole))

    def _usage(self, counts: Json | None) -> Usage:
        # Counts are cumulative, and a later event may leave some out.
        self._counts |= {name: n for name, n in (counts or {}).items() if isinstance(n, int) and n}
        read = self._counts.get("cache_read_input_tokens", 0)
        written = self._counts.get("cache_creation_input_tokens", 0)
        usage = Usage(
            input_tokens=self._counts.get("input_tokens", 0) + read + written,
            output_tokens=self._counts.get("output_tokens", 0),
            cached_tokens=read,
            cache_write_tokens=written,
        )
        return self._earlier_usage + usage if self._pauses else usage

    def _finish(self) -> Iterator[ModelChunk]:
        for index in list(self._open):
            yield from self._stop(index)
        self.complete = True
        match self._ending.get("stop_reason"):
            case "max_tokens" | "model_context_window_exceeded":
                yield StopChunk("length")
            case "pause_turn" if self._pauses == MAX_PAUSES:
                yield StopChunk("length")
            case "refusal":
                details = self._ending.get("stop_details") or {}
                yield from self._refusal(details.get("explanation"))
            case "schema_enforcement_failed":
                raise ModelError("the output did not match its schema.", retryable=True)
