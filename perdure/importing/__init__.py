"""Reading a conversation that was held elsewhere."""

from collections.abc import Sequence
from typing import Any, Literal

from perdure.core.limits import Limits
from perdure.core.messages import Msg

HistoryFormat = Literal["perdure", "openai", "anthropic"]


def read_history(messages: Sequence[Any], format: HistoryFormat, limits: Limits) -> list[Msg]:
    return [Msg.model_validate(message) for message in messages]
