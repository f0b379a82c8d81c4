"""Ways for a reply to wait that hold no worker: sleeping, polling, and asking its owner."""

from datetime import UTC, datetime, timedelta

from perdure.core.base_record import Json
from perdure.core.errors import ConfigurationError, InputRefused
from perdure.core.safety.permissions import OWNER
from perdure.core.text import clip
from perdure.tools.base import StepKind, Tool, exactly
from perdure.tools.options import seconds


class Later(Exception):
    """Raise this from an idempotent tool to have the same call run again after a while."""

    def __init__(self, after: timedelta | float) -> None:
        super().__init__(after)
        value = after.total_seconds() if isinstance(after, timedelta) else after
        # A time that was worked out from a deadline may just have passed.
        is_due = isinstance(value, int | float) and value <= 0
        if after is None:
            raise ConfigurationError("Later needs to know when. Give it a timedelta.")
        self.after = 0.0 if is_due else seconds(after, "The time given to Later") or 0.0
        """The time to wait, in seconds."""


def sleep_tool(longest: timedelta | float = timedelta(days=30)) -> Tool:
    """Gives the model `sleep`, which parks the reply on a timer. A message wakes it early."""
    if (most := seconds(longest, "longest")) is None:
        raise ConfigurationError("longest is None. Give a positive timedelta.")
    return SleepTool(most)


def ask_user_tool(*, external_timeout: timedelta | float | None = None) -> Tool:
    """Gives the model `ask_user`, which parks the reply until its owner answers."""
    return QuestionTool(external_timeout)


class SleepTool(Tool):
    _step_kind = StepKind.SLEEP

    def __init__(self, longest: float) -> None:
        until = "An ISO 8601 time with its UTC offset, such as 2030-01-31T09:00:00+01:00."
        properties = {
            "seconds": {"type": "number", "minimum": 0, "description": "How long."},
            "until": {"type": "string", "description": until},
        }
        super().__init__(
            "sleep",
            f"Wait, and then go on. Give either seconds or until, at most {longest:,.10g} seconds "
            "from now. A message from the user wakes you early.",
            exactly(properties),
            read_only=True,
            concurrency_safe=False,  # the calls after it are meant for after it
        )
        self._longest = longest

    def wakes_at(self, input: Json, now: float) -> float:
        if (until := self._asked_for(input, now)) - now > self._longest:
            at = datetime.fromtimestamp(now, UTC).isoformat(timespec="seconds")
            raise InputRefused(
                f"That is past longest={self._longest:,.10g} seconds. It is now {at}. "
                "Sleep for less."
            )
        return until

    def _asked_for(self, input: Json, now: float) -> float:
        if ("seconds" in input) == ("until" in input):
            raise InputRefused("Give exactly one of seconds and until.")
        if "seconds" in input:
            return now + float(min(input["seconds"], 2 * self._longest + 1))
        try:
            until = datetime.fromisoformat(input["until"])
        except ValueError:
            raise InputRefused(
                f"until is {clip(input['until'], 80)!r}. Give a time such as 2030-01-31T09:00:00Z."
            ) from None
        if until.tzinfo is None:
            raise InputRefused("until has no UTC offset. Add one, such as Z or +01:00.")
        return until.timestamp()


class QuestionTool(Tool):
    _step_kind = StepKind.QUESTION

    def __init__(self, external_timeout: timedelta | float | None) -> None:
        options = "Short answers to choose from. The user may give another."
        text = {"type": "string", "minLength": 1}
        properties = {
            "question": text,
            "options": {"type": "array", "items": text, "maxItems": 20, "description": options},
        }
        super().__init__(
            "ask_user",
            "Ask the user a question, and wait for the answer.",
            exactly(properties, "question"),
            external=True,
            read_only=True,
            concurrency_safe=False,  # one at a time, so that it is plain which a message answers
            answered_by=OWNER,
            external_timeout=external_timeout,
        )
