"""OpenAI's Responses API: the response."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from perdure.core.base_record import Json
from perdure.core.turns.chunks import CallChunk, ModelChunk, StopChunk, ThinkingChunk
from perdure.models.formatting.provider_extras import Provenance
from perdure.models.http.errors import Rejection
from perdure.models.http.response_reader import Reader, openai_usage

# The type of item that each kind of delta belongs to.
_DELTAS = {
    "response.output_text.delta": "message",
    "response.refusal.delta": "message",
    "response.function_call_arguments.delta": "function_call",
    "response.reasoning_summary_text.delta": "reasoning",
    "response.reasoning_text.delta": "reasoning",
}
# What the block itself holds, and so need not be kept twice.
_IN_THE_BLOCK = {
    "message": ("type", "role", "content"),
    "function_call": ("type", "call_id", "name", "arguments"),
}


@dataclass
class _Item:
    position: int
    index: int | None
    fields: Json
    streamed: list[str] = field(default_factory=list)
    done: bool = False

    def is_named_by(self, index: int | None, ids: set[str | None]) -> bool:
        if index is not None and self.index is not None:
            return index == self.index
        return bool(ids & {self.fields.get("id"), self.fields.get("call_id")} - {None, ""})


class ResponsesReader(Reader):
    def __init__(self, origin: Provenance, *, stored: bool, output_limit: int | None) -> None:
        self._origin = origin
        self._stored = stored
        self._output_limit = output_limit
        self._items: list[_Item] = []
        self._refused = False

    def read_event(self, event: Json) -> Iterator[ModelChunk]:
        kind, index = event.get("type"), event.get("output_index")
        if kind in _DELTAS:
            self._refused |= kind == "response.refusal.delta"
            item = self._find({"type": _DELTAS[kind], "id": event.get("item_id")}, index, guess=-1)
            yield from self._delta(item, event["delta"])
        elif kind == "response.reasoning_summary_part.added" and event.get("summary_index"):
            item = self._find({"type": "reasoning", "id": event.get("item_id")}, index, guess=-1)
            yield from self._delta(item, "\n\n")
        elif kind == "response.output_item.added":
            item = self._add(event["item"], index)
            if item.fields["type"] == "function_call":
                yield from self._delta(item, "")
        elif kind == "response.output_item.done":
            yield from self._done(event["item"], index)
        elif kind in ("response.completed", "response.incomplete"):
            yield from self._finish(event["response"], kind.removeprefix("response."))
        elif kind == "response.failed":
            raise Rejection(event["response"].get("error"))
        elif kind == "error":
            raise Rejection(event)

    def read_whole(self, response: Json) -> Iterator[ModelChunk]:
        status = response.get("status") or "completed"
        if status not in ("completed", "incomplete") or "output" not in response:
            raise Rejection(f"it is {status} and has no output")
        return self._finish(response, status)

    def _add(self, fields: Json, index: int | None) -> _Item:
        self._items.append(_Item(len(self._items), index, fields))
        return self._items[-1]

    def _find(self, fields: Json, index: int | None, *, guess: int) -> _Item:
        """The open item that an event is about. llama.cpp leaves out indexes and some ids."""
        alike = [i for i in self._items if not i.done and i.fields["type"] == fields["type"]]
        ids = {fields.get("id"), fields.get("call_id")}
        for item in alike:
            if item.is_named_by(index, ids):
                return item
        unnumbered = [item for item in alike if index is None or item.index is None]
        return unnumbered[guess] if unnumbered else self._add(fields, index)

    def _delta(self, item: _Item, text: str, extras: Json | None = None) -> Iterator[ModelChunk]:
        fields, key = item.fields, item.position
        if fields["type"] == "message":
            yield self._text(text, key, extras)
        elif fields["type"] != "function_call":
            yield ThinkingChunk(text, key, extras)
        elif fields.get("name") or item.done:
            yield CallChunk(
                fields.get("name") or "", text, fields.get("call_id") or "", key, extras
            )
        else:
            return  # A call's first chunk must name it, so this waits for the finished item.
        item.streamed.append(text)

    def _done(self, fields: Json, index: int | None) -> Iterator[ModelChunk]:
        item = self._find(fields, index, guess=0)
        item.fields, item.done = fields, True
        if fields["type"] == "message":
            self._refused |= any("refusal" in part for part in fields.get("content") or ())
        whole, streamed = _text_of(fields), "".join(item.streamed)
        rest = whole.removeprefix(streamed) if whole.startswith(streamed) else ""
        yield from self._delta(item, rest, self._extras(item))

    def _extras(self, item: _Item) -> Json | None:
        fields = item.fields
        has_content = fields.get("encrypted_content") or fields.get("content")
        if fields["type"] == "reasoning" and not (has_content or self._stored):
            return None  # Its id alone would refer to nothing.
        held = _IN_THE_BLOCK.get(fields["type"], ())
        kept = {name: value for name, value in fields.items() if name not in held}
        return self._origin.pack(position=item.position, item=kept)

    def _finish(self, response: Json, status: str) -> Iterator[ModelChunk]:
        self.complete = True
        finished = sum(item.done for item in self._items)
        for index, fields in list(enumerate(response.get("output") or ()))[finished:]:
            yield from self._done(fields, index)
        reason = (response.get("incomplete_details") or {}).get("reason")
        usage = openai_usage(response.get("usage") or {}, "input_tokens", "output_tokens")
        statuses = (status, *(item.fields.get("status") for item in self._items))
        # llama.cpp calls a response completed even if it was cut off.
        is_at_limit = self._output_limit is not None and usage.output_tokens >= self._output_limit
        if self._refused or reason == "content_filter":
            yield from self._refusal()
        elif "incomplete" in statuses or is_at_limit:
            yield StopChunk("length")
        if response.get("usage"):
            yield usage


def _text_of(item: Json) -> str:
    match item["type"]:
        case "function_call":
            return item.get("arguments") or ""
        case "message":
            parts = item.get("content") or ()
            return "".join(part.get("text") or part.get("refusal") or "" for part in parts)
        case "reasoning":
            parts = item.get("summary") or item.get("content") or ()
            return "\n\n".join(part["text"] for part in parts)
    return ""
