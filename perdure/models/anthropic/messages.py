"""Anthropic's Messages API: the request."""

from collections.abc import Iterator, Sequence
from datetime import datetime

from perdure.core.base_record import Json, now
from perdure.models.anthropic.messages_reader import MessagesReader, is_use, with_container
from perdure.models.anthropic.thinking_validity import Prefix
from perdure.models.base import ModelRequest, ToolSchema
from perdure.models.formatting.attachments import Part, text_only
from perdure.models.formatting.conversation import (
    ModelTurn,
    Piece,
    SentCall,
    Thinking,
    UserTurn,
    arrange,
)
from perdure.models.formatting.provider_extras import Provenance
from perdure.models.formatting.sanitising import clean, clean_json
from perdure.models.formatting.tool_schemas import portable_schema
from perdure.models.http.provider_model import ProviderModel
from perdure.models.http.sdk_clients import ANTHROPIC
from perdure.models.prices import Tariff

Turns = Sequence[UserTurn | ModelTurn]
_MAX_TOKENS = 32_000
_ROOM_AFTER_THINKING = 8_000


class AnthropicModel(ProviderModel):
    """A model behind the Messages API. Prompts are cached unless `cache_control=None`."""

    _sdk = ANTHROPIC
    _path = "/v1/messages"
    _refused = dict.fromkeys(
        ("temperature", "top_p", "top_k"),
        "Anthropic's API no longer accepts it. For a server that does, put it in extra_body=.",
    ) | {"betas": "Use extra_headers={'anthropic-beta': ...} instead."}
    _optional = ("cache_control",)

    def _prepare(
        self, request: ModelRequest, host: str, tariff: Tariff
    ) -> tuple[Json, MessagesReader]:
        thinking = self._fields.get("thinking")
        thinking = thinking if isinstance(thinking, dict) else {}
        thinks = thinking.get("type", "disabled") != "disabled"
        body = self._body(
            request,
            [_tool(tool) for tool in request.tools],
            _tool_choice(request.tool_choice, may_force=not thinks),
            system=clean(request.system_prompt) if request.system_prompt.strip() else None,
            max_tokens=_max_tokens(thinking.get("budget_tokens")),
            cache_control={"type": "ephemeral"},
        )
        origin, prefix = Provenance("anthropic", self.name, host), Prefix(body)
        turns = arrange(request.messages)
        body["messages"] = _messages(turns, origin, prefix)
        if not request.is_summary and not isinstance(body.get("container"), str):
            body = with_container(body, _container(turns, origin))
        return body, MessagesReader(origin, prefix, tariff, body["messages"])


def _messages(turns: Turns, origin: Provenance, prefix: Prefix) -> list[Json]:
    """Messages of alternating roles, written block by block so that the prefix keeps up."""
    messages: list[Json] = []

    def add(role: str, block: Json) -> None:
        if not messages or messages[-1]["role"] != role:
            messages.append({"role": role, "content": []})
        messages[-1]["content"].append(block)
        prefix.add(block)

    uses: set[str] = set()
    for at, turn in enumerate(turns):
        if isinstance(turn, UserTurn):
            for part in turn.parts:
                add("user", _part(part))
            continue
        for block in _blocks(turn, turns[at + 1 : at + 2], uses, origin, prefix):
            add("assistant", block)
        for call in turn.calls:
            add("user", _result(call))
    return messages


def _blocks(
    turn: ModelTurn, following: Turns, uses: set[str], origin: Provenance, prefix: Prefix
) -> Iterator[Json]:
    """A turn's blocks. `uses` has the ids of the provider's tools that have been sent so far.

    The result of a provider's tool is stored with its use, though other blocks may have come
    between the two. Its seal tells its place.
    """
    results: list[Json] = []
    for piece in turn.pieces:
        kept = origin.unpack(piece.extras)
        block, result = _as_it_came(piece, kept, prefix), kept.get("result")
        if block and is_use(block):
            if result or _goes_on(block["id"], turn, following, origin):
                uses.add(block["id"])
            else:
                block = None
        if result and result["block"]["tool_use_id"] in uses:
            results.append(clean_json(result))
        elif block is None:
            block = _without_extras(piece, kept, uses)
        if block:
            yield block
        while due := next((r for r in results if prefix.seal(r["block"]) == r["seal"]), None):
            results.remove(due)
            yield due["block"]
    yield from (result["block"] for result in results)


def _as_it_came(piece: Piece, kept: Json, prefix: Prefix) -> Json | None:
    if isinstance(piece, SentCall) or "block" not in kept:
        return None
    block: Json = clean_json(kept["block"])
    if block["type"] in ("text", "thinking"):
        block[block["type"]] = piece.text
    return block if prefix.seal(block) == kept["seal"] else None


def _without_extras(piece: Piece, kept: Json, uses: set[str]) -> Json | None:
    if not isinstance(piece, SentCall):
        return None if isinstance(piece, Thinking) else _part(piece.text)
    call = {"type": "tool_use", "id": piece.id, "name": piece.name, "input": piece.input}
    extra = kept.get("call", {})
    # A call that the provider's code made says so only as long as that code is sent too.
    is_orphan = "caller" in extra and extra["caller"].get("tool_id") not in uses
    return call if is_orphan else call | extra


def _goes_on(use_id: str, turn: ModelTurn, following: Turns, origin: Provenance) -> bool:
    """A tool that waited for a call of ours must end in the next turn, or the API refuses it."""
    if not following:
        return bool(turn.calls)
    if isinstance(following[0], UserTurn):
        return False
    kept = [origin.unpack(piece.extras) for piece in following[0].pieces]
    results = (one["result"]["block"]["tool_use_id"] for one in kept if "result" in one)
    callers = (one.get("call", {}).get("caller", {}).get("tool_id") for one in kept)
    return use_id in (*results, *callers)


def _container(turns: Turns, origin: Provenance) -> Json | None:
    """Where the provider last ran code. A waiting tool needs it, and later code finds its files."""
    for turn in reversed(turns):
        for piece in reversed(turn.pieces) if isinstance(turn, ModelTurn) else ():
            container: Json | None = origin.unpack(piece.extras).get("container")
            if container:
                expiry = container.get("expires_at")
                is_alive = not expiry or datetime.fromisoformat(expiry) > now()
                return container if is_alive or turn is turns[-1] else None
    return None


def _max_tokens(budget: object) -> int:
    # Thinking counts towards the limit, which must exceed its budget.
    return max(_MAX_TOKENS, budget + _ROOM_AFTER_THINKING if isinstance(budget, int) else 0)


def _tool(tool: ToolSchema) -> Json:
    schema = portable_schema(tool.input_schema, unicode_patterns=True)
    return {"name": tool.name, "description": tool.description, "input_schema": schema}


def _tool_choice(choice: str, *, may_force: bool) -> Json:
    if choice in ("auto", "none"):
        return {"type": choice}
    if not may_force:
        return {"type": "auto"}
    return {"type": "any"} if choice == "required" else {"type": "tool", "name": choice}


def _part(part: Part) -> Json:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    source: Json = {"type": "base64", "media_type": part.media_type, "data": part.data}
    if part.url:
        source = {"type": "url", "url": part.url}
    if part.is_image:
        return {"type": "image", "source": source}
    return {"type": "document", "source": source, "title": part.filename[:200]}


def _result(call: SentCall) -> Json:
    block: Json = {"type": "tool_result", "tool_use_id": call.id}
    if call.result:
        block["content"] = text_only(call.result) or [_part(part) for part in call.result]
    if call.failed:
        block["is_error"] = True
        block.setdefault("content", "The call failed.")  # An error may not be empty.
    return block
