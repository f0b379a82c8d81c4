"""What a step is, and the transactions in which an attempt takes one."""

from collections.abc import Awaitable, Callable, Collection
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar

from perdure.core.errors import PerdureError
from perdure.store.documents import EventBatch
from perdure.store.replies import interrupts
from perdure.store.replies.interrupts import StopCause
from perdure.store.transaction import Transaction
from perdure.store.workers import attempts
from perdure.store.workers.attempts import FATAL_DEATHS, Attempt, HeldBy, StepId

T = TypeVar("T")


class WorkerStopping(Exception):
    """This step is for another worker."""


class StepKillsWorkers(PerdureError):
    def __str__(self) -> str:
        return (
            f"{self.args[0]} was given up, since {FATAL_DEATHS} workers in a row were lost while "
            "they ran it. Look for what ends the process, such as a crash or too much memory."
        )


class NotAhead(Exception):
    """This step cannot run ahead after all. Nothing of it is stored, and its activity takes it."""


@dataclass(frozen=True, kw_only=True)
class Step:
    id: StepId
    what: str
    """For messages, as the subject of a sentence."""
    is_hook: bool = False
    """A hook does not count towards `max_concurrent`, and has no partial output to record."""
    is_ahead: bool = False
    """Whether it begins before Temporal has scheduled its activity."""
    begin: Callable[[Transaction, EventBatch], Any] | None = None
    """Gives what the step needs from the store. It shares the transaction that takes the step."""
    then: Callable[[Any], "Step | None"] | None = None
    """Names the next step from what this one has stored, if its caller will go straight on."""
    stops_for: Collection[StopCause] = tuple(StopCause)
    blocked_timeout: Callable[[], Awaitable[float]] | None = None
    """Gives the seconds for which to wait for a worker that is alive, but whose loop is blocked."""
    give_up: Callable[[str], Awaitable[Any]] | None = None
    """Runs in its place once it has killed too many workers. Without it, that is an error."""


@dataclass(frozen=True)
class Taken:
    attempt: Attempt
    deaths: int
    """How many workers were lost while they ran the step."""
    inputs: Any = None
    """What the step's `begin` gave, if it has run."""


def take(
    tx: Transaction, step: Step, attempt: Attempt, finished: Collection[Attempt], force: bool
) -> Taken | HeldBy:
    # `begin` locks the reply, and every transaction must do that before it locks an attempt.
    reply = tx.find_reply(step.id.reply_id) if step.begin else None
    if step.is_ahead and reply and (reply.progress.stopping or interrupts.is_requested(tx, reply)):
        raise NotAhead
    if isinstance(deaths := attempts.take(tx, attempt, finished, force), HeldBy):
        return deaths
    # A step that has lost a worker may wait for its turn, and its inputs would be old by then.
    if deaths or not step.begin:
        return Taken(attempt, deaths)
    return Taken(attempt, 0, step.begin(tx, attempt.no_events))


def end_and_take_next(
    tx: Transaction, step: Step, ended: Attempt, work: Callable[..., T], *args: Any
) -> tuple[T, Taken | None]:
    """Commit a step and take the next, so that the reply is locked, read and saved only once."""
    stored = work(tx, *args)
    attempts.release(tx, [ended])
    if not (step.then and (following := step.then(stored)) and following.begin):
        return stored, None
    # After a reset, another attempt may have been there before. That is left to `take`.
    if not attempts.take_if_free(tx, attempt := Attempt(following.id, ended.worker_id)):
        return stored, None
    inputs = None
    with suppress(PerdureError):  # that step meets it again, and this one's work must stand
        inputs = following.begin(tx, attempt.no_events)
    return stored, Taken(attempt, 0, inputs)
