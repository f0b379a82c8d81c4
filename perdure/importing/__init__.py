"""Reading a conversation that was held elsewhere.

A reader for each format turns one message into blocks, and `Transcript` arranges those as Perdure
stores them. What is not read is kept as metadata, and what cannot be kept is refused.
"""

import warnings
from collections.abc import Callable, Sequence
from typing import Any, Literal

from perdure.core.errors import InputRefused
from perdure.core.inputs import count_parts
from perdure.core.messages import Msg
from perdure.core.records.limits import Limits
from perdure.importing import anthropic_format, openai_format, perdure_format
from perdure.importing.fields import Fields, refusal
from perdure.importing.transcript import Transcript

HistoryFormat = Literal["perdure", "openai", "anthropic"]
_READERS: dict[str, Callable[[Fields], Msg]] = {
    "perdure": perdure_format.read_message,
    "openai": openai_format.read_message,
    "anthropic": anthropic_format.read_message,
}
_ADVICE = "Give its text to the agent as system_prompt."


def read_history(messages: Sequence[Any], format: HistoryFormat, limits: Limits) -> list[Msg]:
    """Messages as `history` would give them, or an `InputRefused` that names a position."""
    if not (isinstance(format, str) and format in _READERS):
        raise InputRefused(f"format is {format!r}. Use {', '.join(_READERS)}.")
    if not isinstance(messages, list | tuple):
        raise InputRefused(
            f"messages is of type {type(messages).__name__}. Give the list of messages itself, "
            "parsed if it is JSON."
        )
    limits.check_parts(count_parts(messages), "the history")
    # In Perdure's own format each assistant message is a whole reply already.
    transcript = Transcript(limits, merges=format != "perdure")
    system: list[str] = []
    for position, message in enumerate(messages):
        fields = Fields(message, f"messages[{position}]", limits)
        if fields.is_system_message:
            system.append(fields.path)
            transcript.keep(fields.whole(), fields.path)
        else:
            transcript.add(_READERS[format](fields), fields.path)
            transcript.keep(fields.unread(), fields.path)
    known = transcript.finish()
    if system and not known:
        raise refusal(system[0], f"is a system message, with no other to be kept with. {_ADVICE}")
    if system:
        more = f" and {len(system) - 1} more" if system[1:] else ""
        # With no registry, Python shows this for each import, and not only for the first.
        warnings.warn_explicit(
            f"import_history keeps a system message ({system[0]}{more}) only as metadata, and "
            f"the model will not see it. {_ADVICE}",
            UserWarning,
            __name__,  # the caller's frames are in another thread
            0,
        )
    return known
