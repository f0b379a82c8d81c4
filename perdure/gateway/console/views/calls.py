"""A call as the person who must answer it sees it."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from perdure.contracts.public import PendingCall
from perdure.core.arguments import dump_json, has_exact_numbers, parse_arguments
from perdure.core.base_record import Json
from perdure.core.errors import InputRefused
from perdure.core.limits import Limits
from perdure.core.messages import CallState, Msg
from perdure.gateway.console.formats import element_id, words
from perdure.gateway.console.views.input_form import Field, fields_of
from perdure.gateway.inputs import is_from_user

_GIST_LENGTH = 120
_UNKNOWN = re.compile(
    r"Its outcome is unknown: (?:OutcomeUnknown: )?(.+)\. It may already have happened\.", re.DOTALL
)


class Argument(NamedTuple):
    label: str
    text: str
    is_json: bool


@dataclass(frozen=True)
class Card:
    call: PendingCall
    may_answer: bool
    may_amend: bool
    said: Sequence[Msg] = ()

    @property
    def id(self) -> str:
        """A call that waits a second time gets a second card."""
        return element_id(self.call.session, self.call.id, self.call.version)

    @property
    def kind(self) -> Literal["approval", "external", "question", "unknown"]:
        if self.call.is_question:
            return "question"
        if self.call.outcome_unknown:
            return "unknown"
        return "external" if self.call.state == CallState.SUBMITTED else "approval"

    @property
    def fields(self) -> list[Field]:
        input = parsed(self.call.input)
        return [] if input is None else fields_of(self.call.input_schema or {}, input)


def parsed(raw: str) -> Json | None:
    try:
        return parse_arguments(raw, Limits())
    except InputRefused:
        return None


def arguments(raw: str) -> list[Argument]:
    """All of an input, with nothing cut short or rounded."""
    if (input := parsed(raw)) is None:
        return [Argument("Input", raw, is_json=True)]
    return [_argument(words(name), value) for name, value in input.items()]


def _argument(label: str, value: Any) -> Argument:
    if isinstance(value, str) and value.strip():
        return Argument(label, value, is_json=False)
    if has_exact_numbers(value):
        return Argument(label, dump_json(value), is_json=True)
    return Argument(label, json.dumps(value, ensure_ascii=False, indent=2), is_json=True)


def gist(raw: str) -> str:
    """The start of an input, for a line that unfolds to the rest."""
    pairs = (f"{one.label}: {one.text[:_GIST_LENGTH]}" for one in arguments(raw))
    text = " ".join(", ".join(pairs).split())
    return text if len(text) <= _GIST_LENGTH else f"{text[:_GIST_LENGTH]}…"


def why(reason: str) -> str:
    """Why a call asks, without a class's name or the warning that its card gives anyway."""
    unknown = _UNKNOWN.fullmatch(reason)
    return f"Its outcome is unknown: {unknown[1].removesuffix('.')}." if unknown else reason


def said_before(latest: Sequence[Msg]) -> list[Msg]:
    """What the user said last, and what the agent has said last since then."""
    said: list[Msg] = []
    for message in reversed(latest):
        if is_from_user(message):
            return [message, *said]
        texts = [block for block in message.content if block.type == "text" and block.text.strip()]
        if message.role == "assistant" and texts and not said:
            said = [message.but(content=[texts[-1]])]
    return said
