"""Whether a response of pydantic-ai is a whole answer. It calls some complete that are not."""

from typing import Literal

from pydantic_ai.messages import ModelResponse
from pydantic_ai.models import Model

from perdure.core.errors import ModelError
from perdure.core.text import clip
from perdure.models.pydantic_ai.sdks import is_a

_REFUSALS = ("refusal", "LANGUAGE")


def stop_of(
    response: ModelResponse, model: Model, *, counts_as_it_goes: bool
) -> Literal["length", "refusal"] | None:
    """Why the turn was cut short, if it was. Raises if it should be tried again.

    Args:
        counts_as_it_goes: Whether the stream had usage from its start, which so proves no end.
    """
    reason, said = response.finish_reason, (response.provider_details or {}).get("finish_reason")
    if reason == "content_filter" or said in _REFUSALS:
        return "refusal"
    if reason == "length" or response.state == "suspended":
        return "length"
    # Servers of Chat Completions have many words for a good ending, and some have none. Where
    # there is none, pydantic-ai makes up a reason, even for a stream that was cut short.
    is_chat = is_a(model, "OpenAIChatModel")
    if reason == "error" or (said and not reason and not is_chat):
        message = f"the response ended with {clip(str(said or 'an error'), 80)}."
        if said == "MISSING_THOUGHT_SIGNATURE":
            raise ModelError(message, blames="reasoning")
        raise ModelError(message, retryable=True)
    has_final_count = response.usage.total_tokens and not counts_as_it_goes
    has_ended = said or (reason and not is_chat) or has_final_count or model.provider is None
    if response.state != "complete" or not has_ended:
        raise ModelError("the stream ended before the response was complete.", retryable=True)
    return None
