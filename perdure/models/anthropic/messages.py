"""Anthropic's Messages API: the request."""

from perdure.core.base_record import Json
from perdure.models.anthropic.messages_reader import MessagesReader
from perdure.models.anthropic.thinking_validity import Prefix
from perdure.models.base import ModelRequest, ToolSchema
from perdure.models.formatting.attachments import Part, text_only
from perdure.models.formatting.conversation import Piece, SentCall, Text, UserTurn, arrange
from perdure.models.formatting.provider_extras import Provenance
from perdure.models.formatting.sanitising import clean, clean_json
from perdure.models.formatting.tool_schemas import portable_schema
from perdure.models.http.provider_model import ProviderModel
from perdure.models.http.sdk_clients import ANTHROPIC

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

    def _prepare(self, request: ModelRequest, host: str) -> tuple[Json, MessagesReader]:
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
        body["messages"] = _messages(request, origin, prefix)
        return body, MessagesReader(origin, prefix)


def _messages(request: ModelRequest, origin: Provenance, prefix: Prefix) -> list[Json]:
    """Messages of alternating roles, written block by block so that the prefix keeps up."""
    messages: list[Json] = []

    def add(role: str, block: Json) -> None:
        if not messages or messages[-1]["role"] != role:
            messages.append({"role": role, "content": []})
        messages[-1]["content"].append(block)
        prefix.add(block)

    for turn in arrange(request.messages):
        if isinstance(turn, UserTurn):
            for part in turn.parts:
                add("user", _part(part))
            continue
        for piece in turn.pieces:
            if block := _block(piece, origin, prefix):
                add("assistant", block)
        for call in turn.calls:
            add("user", _result(call))
    return messages


def _block(piece: Piece, origin: Provenance, prefix: Prefix) -> Json | None:
    if isinstance(piece, SentCall):
        return {"type": "tool_use", "id": piece.id, "name": piece.name, "input": piece.input}
    if kept := origin.unpack(piece.extras):
        block: Json = clean_json(kept["block"])
        if block["type"] in ("text", "thinking"):
            block[block["type"]] = piece.text
        if prefix.seal(block) == kept["seal"]:
            return block
    return _part(piece.text) if isinstance(piece, Text) else None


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
