"""What a caller chooses, and the gateway does not take on trust: ids, labels and messages."""

import hashlib
import json
import re
from collections.abc import Iterable, Sequence

from perdure.client import Client
from perdure.core.errors import InputRefused
from perdure.core.messages import Block, DataBlock, Msg, TextBlock
from perdure.core.records.session_details import Labels, has_labels
from perdure.gateway.auth.authorisation import Act
from perdure.gateway.auth.principal import Principal

# An agent's name and a version 5 UUID, which whoever knows the call can work out in advance.
_SUB_AGENTS_ID = re.compile(r"(?P<agent>.+)-[0-9a-f]{12}5[0-9a-f]{3}[89ab][0-9a-f]{15}", re.DOTALL)
_SIGNATURE = re.compile(r"\A\[Written by [^\n]*, not by this chat's owner\]\n")


def digest(*values: object) -> str:
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()[:32]


def reply_id_for(session: str, caller: str, purpose: str, key: str | None) -> str | None:
    """Reply ids are shared by all sessions, so no caller gets to choose one."""
    return None if key is None else digest(session, caller, purpose, key)


async def check_not_reserved(client: Client, session: str) -> None:
    """Refuse an id that Perdure may need for a workflow of its own or for a sub-agent."""
    if session.startswith("perdure-") or (
        (found := _SUB_AGENTS_ID.fullmatch(session))
        and any(found["agent"] == known.name for known in await client.agents(live=False))
    ):
        raise InputRefused(
            "Ids of that form are kept for Perdure's own workflows and for sub-agents. Choose "
            "one that starts neither with `perdure-` nor with an agent's name.",
            code="reserved_id",
        )


def with_own_labels(caller: Principal, labels: Labels) -> Labels:
    """Add the caller's labels, so that what it makes or changes stays within its own tenant."""
    merged = {**caller.labels, **labels}
    if not has_labels(merged, caller.labels):
        raise InputRefused(
            f"A session must keep your own labels, {caller.labels}. Leave those as they are.",
            code="forbidden",
        )
    return merged


def acts_of_sending(messages: Sequence[Msg]) -> Iterable[Act]:
    """What it takes to send these messages, beyond driving the session."""
    for message in messages:
        if message.metadata:
            yield Act.SET_DETAILS
        if not (is_from_user(message) and is_plain(message.content)):
            yield Act.SEND_UNCHECKED


def signed(message: Msg, author: str) -> Msg:
    """A user's message that someone else wrote in that user's session.

    Models and stock chats take every such message for the owner's, and show no name. So the text
    itself says who wrote it. Anyone can type those words, but only an admin can set the metadata.
    """
    if not is_from_user(message):
        return message
    content = [  # an edit of a signed message comes back with the signature
        block.but(text=unsigned(block.text)) if isinstance(block, TextBlock) else block
        for block in message.content
        if not (isinstance(block, TextBlock) and _SIGNATURE.fullmatch(block.text))
    ]
    signature = TextBlock(text=f"[Written by {author}, not by this chat's owner]\n")
    metadata = message.metadata | {"written_by": author}
    return message.but(content=[signature, *content], metadata=metadata)


def unsigned(text: str) -> str:
    return _SIGNATURE.sub("", text)


def is_from_user(message: Msg) -> bool:
    """Perdure's own notes to the model have the role `user` too, but go under its name."""
    return message.role == "user" and message.name != "perdure"


def is_plain(blocks: Iterable[Block]) -> bool:
    """A model's server fetches a URL from inside its own network, and reads extras as its own.

    Citations and commentary are marks that only a model's own text has.
    """
    return not any(
        (isinstance(block, TextBlock) and (block.extras or block.citations or block.commentary))
        or (isinstance(block, DataBlock) and not (block.source.url or "data:").startswith("data:"))
        for block in blocks
    )
