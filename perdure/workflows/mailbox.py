"""Signals that have arrived and are not yet delivered."""

from collections.abc import Container, Sequence
from typing import Any

from temporalio import workflow

with workflow.unsafe.imports_passed_through():
    from perdure.contracts import Letter, Signal
    from perdure.core.errors import InputRefused
    from perdure.core.limits import DEEPEST_JSON, measure


class Mailbox:
    def __init__(self, received: int) -> None:
        self.received = received
        self.is_stale = False
        """Whether someone has said that the store knows more than this workflow."""
        self.is_woken = False
        """Whether it was a signal or a reset that said so. Only a reset wakes a root."""
        self._letters: list[tuple[Letter, Sequence[str]]] = []

    def add(self, signal: Signal, arguments: Sequence[Any], problem: str | None = None) -> None:
        self.received += 1
        problem = problem or _problem(signal, arguments)
        letter = Letter(
            signal=signal,
            number=self.received,
            received_at=workflow.time(),
            payload=None if problem else arguments[0],
            problem=problem,
        )
        self._letters.append((letter, _call_ids(letter.payload)))

    def next(self, held: Container[str]) -> Letter | None:
        """The oldest letter that names none of the `held` calls."""
        free = (letter for letter, ids in self._letters if not any(id in held for id in ids))
        return next(free, None)

    def remove(self, letter: Letter) -> None:
        self._letters = [item for item in self._letters if item[0].number != letter.number]


def json_problem(value: Any) -> str | None:
    """Why a payload cannot safely be passed on to an activity."""
    try:
        if measure(value, "the payload", DEEPEST_JSON)[1] > DEEPEST_JSON:
            return "The payload is nested past the limit json_depth. Flatten it."
    except InputRefused as error:
        return str(error)
    return None


def _problem(signal: Signal, arguments: Sequence[Any]) -> str | None:
    if len(arguments) != 1:
        return f"The signal {signal.value} came with {len(arguments)} inputs. Send one JSON value."
    return json_problem(arguments[0])


def _call_ids(payload: Any) -> list[str]:
    items = payload if isinstance(payload, list) else [payload]
    ids = (item.get("call_id") for item in items if isinstance(item, dict))
    return [id for id in ids if isinstance(id, str)]
