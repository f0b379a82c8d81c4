"""What a chat's request asks of its session.

Both protocols post the whole conversation each time, and the sender can write anything in it. The
store is the only history. So all that is taken from a request is its last message, if that is a
user's, and its answers to the calls that wait right now.
"""

import json
import re
from collections.abc import Collection
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

from pydantic import BaseModel, ConfigDict
from pydantic.alias_generators import to_camel

from perdure.contracts.public import PendingCall
from perdure.contracts.snapshot import Snapshot
from perdure.core.base_record import Json
from perdure.core.errors import InputRefused
from perdure.core.inputs import Confirmation, ExternalResult
from perdure.core.messages import CallState, DataBlock, Msg
from perdure.gateway.access.inputs import digest, is_from_user, unsigned

_VERSION = re.compile("[0-9]{1,9}")


class Lenient(BaseModel):
    """Part of a request. Unknown fields are ignored, since each release of a client adds some."""

    model_config = ConfigDict(alias_generator=to_camel, frozen=True)


@dataclass(frozen=True)
class Approval:
    is_approved: bool
    reason: str | None = None
    input: Json | None = None
    happened: bool | None = None


@dataclass(frozen=True)
class ToolOutput:
    output: Any
    is_error: bool = False


@dataclass(frozen=True, kw_only=True)
class ChatInput:
    session: str
    message: Msg | None = None
    """The request's last message, if that is a user's."""
    origin: Json = field(default_factory=dict)
    """The metadata to keep with the message: `protocol`, and `run_id` if requests have ids."""
    caller_context: list[tuple[str, str]] = field(default_factory=list)
    """What the page says of itself, for the reply that the message starts."""
    may_regenerate: bool = False
    """Whether a message that has been answered already is to be answered anew."""
    seen: Collection[str] | None = None
    """The ids of the request's messages, if a new one replaces the user's messages that it lacks.

    Some front ends give an edited message a new id. Their edit then looks like a message from a
    window that is out of date, so it counts as one only where the application asks for that.
    """
    approvals: dict[str, Approval] = field(default_factory=dict)
    """The approvals and denials, by `question_id`."""
    outputs: dict[str, ToolOutput] = field(default_factory=dict)
    """The outputs of the client's own tools, by call id."""


@dataclass(frozen=True, kw_only=True)
class Send:
    message: Msg
    key: str
    replaces: str | None = None
    """The message that the session must first be rewound to before."""


def plan_message(input: ChatInput, snapshot: Snapshot | None) -> Send | None:
    """What to send, or None if the request only follows what the session is doing."""
    if (message := input.message) is None:
        return None
    rewinds = snapshot.session.rewinds if snapshot else 0
    known = [*snapshot.transcript, *snapshot.unread] if snapshot else []
    users = [one for one in known if is_from_user(one)]
    stored = next((one for one in users if one.id == message.id), None)
    if snapshot and stored and _content(stored) == _content(message):
        is_busy = snapshot.draft is not None or bool(snapshot.unread)
        run_id = input.origin.get("run_id")
        is_repeat = run_id is not None and run_id == stored.metadata.get("run_id")
        if not input.may_regenerate or is_repeat or (is_busy and stored is users[-1]):
            return None
    _check(message)
    if stored is None and (seen := input.seen) is not None:
        missing = list(takewhile(lambda one: one.id not in seen, reversed(users)))
        stored = missing[-1] if missing else None
    # The same request twice gives the same key, and so one reply. An edit or a regenerate keeps the
    # message's id, but comes after one more rewind.
    rewinds += stored is not None
    key = digest(message.id, _content(message), rewinds)
    return Send(message=message, key=key, replaces=stored.id if stored else None)


def plan_answers(
    input: ChatInput, pending: list[PendingCall]
) -> list[tuple[PendingCall, Confirmation | ExternalResult]]:
    """The answers for calls that wait. The others are late, repeated or invented."""
    return [(call, answer) for call in pending if (answer := _answer(input, call))]


def _answer(input: ChatInput, call: PendingCall) -> Confirmation | ExternalResult | None:
    if call.state == CallState.SUBMITTED and (given := input.outputs.get(call.id)):
        # As text, or a value that looks like a data block could name a URL for a model to fetch.
        output = given.output
        text = output if isinstance(output, str) else json.dumps(output, ensure_ascii=False)
        state = "error" if given.is_error else "success"
        return ExternalResult(call_id=call.id, output=text, state=state, version=call.version)
    if call.state != CallState.ASKING:
        return None
    for question, approval in reversed(input.approvals.items()):
        call_id, _, version = question.rpartition(":")
        if call_id == call.id and _VERSION.fullmatch(version):
            return _confirmation(call, approval, int(version), input.message)
    return None


def _confirmation(
    call: PendingCall, approval: Approval, seen: int, sent: Msg | None
) -> Confirmation | None:
    """A message outdates an approval, unless the two came together. It outdates no denial."""
    answer = Confirmation(call_id=call.id, confirmed=False, happened=approval.happened)
    if not approval.is_approved:
        return answer.but(reason=approval.reason, version=seen)
    came_together = bool(sent and call.unread and call.unread[-1].id == sent.id)
    if call.version not in (seen, seen + came_together):
        return None
    rerun = call.rerun or None
    return answer.but(confirmed=True, input=approval.input, rerun=rerun, version=call.version)


def _content(message: Msg) -> list[str | None]:
    """As much of a message as both protocols carry to the client and back unchanged."""
    files = (block.source for block in message.content if isinstance(block, DataBlock))
    return [unsigned(message.text), *(source.data or source.url for source in files)]


def _check(message: Msg) -> None:
    if not any(_content(message)):
        raise InputRefused("The last message has neither text nor a file. Send one or the other.")
    if any(isinstance(block, DataBlock) and block.source.url for block in message.content):
        raise InputRefused(
            "The message names a file by an address, which a chat may not have the model fetch. "
            "Send the file's content, in base64."
        )
