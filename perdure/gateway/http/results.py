"""A reply's result, as the gateway sends it."""

from typing import Any

from perdure.client import Reply
from perdure.core.records.results import ReplyCancelled, ReplyFailed, Result


async def result_of(reply: Reply) -> Result:
    """The result, however the reply ended. Its output stays JSON, even if its type is known."""
    try:
        return await reply.result(Any)
    except (ReplyFailed, ReplyCancelled) as ending:
        return ending.result
