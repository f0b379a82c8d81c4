"""What people and other systems send to a reply, and how it is read."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Literal, TypeVar

from pydantic import ConfigDict, Field, StrictBool, ValidationError, field_validator

from perdure.core.base_record import Json, Record, explain
from perdure.core.errors import InputRefused
from perdure.core.messages import DataBlock, Msg, Output, TextBlock, blocks_of
from perdure.core.records.limits import Limits
from perdure.core.safety.permissions import PermissionRule
from perdure.core.text import clip
from perdure.core.turns.arguments import dump_json, has_exact_numbers

_TOOL_KEY = re.compile(
    r"(tool|function)_?(calls?|use|results?|responses?|invocations)(_?id)?", re.IGNORECASE
)
_TOOL_TYPE = re.compile(r"tool|(\w+_)?(tool[_-](use|call|result)|call(_output)?)")


class Input(Record):
    """A payload from outside. A mistyped field is refused, since dropping it could do harm."""

    model_config = ConfigDict(extra="forbid")


class Answer(Input):
    call_id: str
    by: str | None = None
    reply_id: str | None = None
    answer_id: str | None = Field(default=None, max_length=64)
    """Echoed by the event that accepts or refuses this answer."""
    version: int | None = None
    """The version of the `PendingCall` that its author saw. If that has changed, it is refused.

    A message that has come since counts as a change only for an approval.
    """


class Confirmation(Answer):
    """An approval or a denial of a call, for `Reply.answer`."""

    confirmed: StrictBool
    input: Json | str | None = None
    rules: list[PermissionRule] | None = None
    remember: StrictBool = False
    """Add the call's suggested rules to the session's."""
    reason: str | None = None
    rerun: int | None = None
    happened: StrictBool | None = None
    """Whether the calls in doubt that hold this one took effect, which settles them.

    Without this, an approval settles them as not known, and a denial leaves them in doubt.
    """
    roles: list[str] | None = None
    """The roles that its author may answer for, which it then gives no more than.

    An edited input is judged before it is accepted, and a remembered rule lifts only asks for these
    roles. Only doubts that ask for them are settled. Without this, the sender is trusted with
    everything. `"*"` stands for every role.
    """

    @field_validator("input")
    @classmethod
    def _exact_numbers_travel_as_text(cls, input: Json | str | None) -> Json | str | None:
        with suppress(TypeError, RecursionError):  # `read_answers` says what is not JSON
            return dump_json(input) if has_exact_numbers(input) else input
        return input

    @property
    def needs_check(self) -> bool:
        """Whether it is an edit by someone with only some roles, which a worker must judge."""
        return self.confirmed and self.roles is not None and self.input is not None

    @property
    def raw_input(self) -> str | None:
        """The edited input as JSON text, if there is one."""
        if isinstance(self.input, dict):
            return json.dumps(self.input, ensure_ascii=False)
        return self.input


class ExternalResult(Answer):
    """The result of an external call, or of one whose outcome is unknown, for `Reply.answer`."""

    output: Output
    state: Literal["success", "error", "denied", "interrupted"] = "success"
    metadata: Json = Field(default_factory=dict)

    @field_validator("output", mode="before")
    @classmethod
    def _other_values_become_json_text(cls, output: Any) -> Any:
        if isinstance(output, TextBlock | DataBlock):
            return [output]
        if isinstance(output, str) or (isinstance(output, list) and _are_blocks(output)):
            return output
        try:
            return json.dumps(output, ensure_ascii=False)
        except (TypeError, RecursionError) as error:
            raise ValueError(f"give text, blocks or a JSON value ({error})") from None


class Settlement(Input):
    """What a person has found out about a call that is in doubt."""

    call_id: str
    happened: StrictBool
    output: str | None = Field(default=None, max_length=10_000)
    by: str | None = None


def _are_blocks(items: Sequence[Any]) -> bool:
    def is_block(item: Any) -> bool:
        if isinstance(item, dict):
            kind = item.get("type")
            return (kind == "text" and "text" in item) or (kind == "data" and "source" in item)
        return isinstance(item, TextBlock | DataBlock)

    return bool(items) and all(map(is_block, items))


R = TypeVar("R", bound=Record)
A = TypeVar("A", bound=Answer)


def read(kind: type[R], payload: Any, what: str) -> R:
    try:
        return kind.model_validate(payload)
    except ValidationError as error:
        fields = ", ".join(kind.model_fields)
        raise InputRefused(
            f"The {what} is malformed: {explain(error)}. Send an object with the fields {fields}."
        ) from None


def read_answers(kind: type[A], payload: Any, limits: Limits) -> list[A]:
    """The answers in a signal's payload, which is one of them or a list."""
    items = payload if isinstance(payload, list) else [payload]
    if not items:
        raise InputRefused("The list of answers is empty. Send at least one.")
    for output in (item.get("output") for item in items if isinstance(item, dict)):
        if isinstance(output, list) and len(output) > limits.message_parts and _are_blocks(output):
            limits.check_parts(len(output), "the external result")
    answers = [read(kind, item, "answer") for item in items]
    for answer in answers:
        if isinstance(answer, Confirmation):
            limits.check_json(answer.input, "the edited input", "call_input_bytes")
            limits.check_json([answer.reason, answer.by], "the reason")
        elif isinstance(answer, ExternalResult):
            limits.check_parts(len(blocks_of(answer.output)), "the external result")
            limits.check_json(answer.dump()["output"], "the external result")
            limits.check_json(answer.metadata, "the result's metadata")
    return answers


def read_messages(input: Any, limits: Limits) -> list[Msg]:
    """User input as messages. It may be nothing, text, blocks, a message or a list of messages."""
    limits.check_parts(count_parts(input), "the input")
    items = _items(input)
    for item in items:
        if sign := sign_of_tool_use(item):
            raise InputRefused(
                f"An input may not hold {sign}: Perdure records only the tool calls that its own "
                "agents make, and would lose this one. Bring an earlier conversation into a new "
                "session with import_history, or describe the call in the text of a message."
            )
    if items and not any(_is_message(item) for item in items):
        items = [{"content": items}]
    try:
        messages = [Msg.model_validate(item) for item in items]
    except ValidationError as error:
        raise InputRefused(
            f"The input is malformed: {explain(error)}. Send text, or text and data blocks, "
            'or messages such as {"role": "user", "content": "Hello"}.'
        ) from None
    for message in messages:
        if message.role == "system":
            raise InputRefused("An input may not have the role system. Set system_prompt instead.")
        for block in message.content:
            if not isinstance(block, TextBlock | DataBlock):
                raise InputRefused(
                    f"An input may not hold a {block.type} block. Use text or data, or bring an "
                    "earlier conversation into a new session with import_history."
                )
        limits.check_json(message.metadata, "the message's metadata")
        limits.check_json([_content(block) for block in message.content], "the message")
    return messages


def sign_of_tool_use(item: Any, depth: int = 2) -> str:
    """What shows that a message or a block, in any provider's format, is a call or its result."""
    if not isinstance(item, dict):
        return ""
    for key, value in item.items():
        if value and isinstance(key, str) and _TOOL_KEY.fullmatch(key):
            return key
    if item.get("role") in ("tool", "function"):
        return f"the role {item['role']}"
    if isinstance(kind := item.get("type"), str) and _TOOL_TYPE.fullmatch(kind):
        return f"a {clip(kind, 80)} block"
    inner = [item.get(key) for key in ("content", "parts", "additional_kwargs")] if depth else []
    parts = (part for one in inner for part in (one if isinstance(one, list | tuple) else [one]))
    return next(filter(None, (sign_of_tool_use(part, depth - 1) for part in parts)), "")


def count_parts(input: Any) -> int:
    """The blocks in all of an input's messages, without reading any."""
    contents = (
        item.get("content") if isinstance(item, dict) else getattr(item, "content", None)
        for item in _items(input)
    )
    return sum(len(one) or 1 if isinstance(one, list | tuple) else 1 for one in contents)


def _items(input: Any) -> Sequence[Any]:
    return [] if input is None else input if isinstance(input, list | tuple) else [input]


def _is_message(item: Any) -> bool:
    return isinstance(item, Msg) or (isinstance(item, dict) and "content" in item)


def _content(block: Any) -> str:
    return block.text if isinstance(block, TextBlock) else block.source.data or block.source.url
