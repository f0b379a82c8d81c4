"""Giving a result's output, which is stored as JSON, the type that its reader asks for."""

from functools import partial
from typing import Any

from perdure.core.errors import ConfigurationError, InputRefused
from perdure.core.records.limits import Limits
from perdure.core.records.results import FinishedReason, Result


async def with_output_type(result: Result, output_type: Any, limits: Limits) -> Result:
    if output_type in (None, Any) or result.finished_reason != FinishedReason.COMPLETED:
        return result
    from perdure.tools.structured_output import load_output  # slow to import, and seldom needed
    from perdure.tools.validation.time_limit import run_check

    load = partial(load_output, output_type, result.output)
    try:
        return result.but(output=await run_check(load, limits))
    except InputRefused as error:
        if result.output is None:  # the reply has no output, rather than a wrong one
            return result
        name = output_type.__name__ if isinstance(output_type, type) else output_type
        raise ConfigurationError(
            f"The output of reply {result.reply_id!r} is not a {name}: {error}. "
            "Give the output_type that its agent had."
        ) from None
