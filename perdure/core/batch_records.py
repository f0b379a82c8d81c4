"""What a client reads about a batch: many inputs to one agent, each in a session of its own."""

from typing import Literal

from pydantic import Field

from perdure.core.base_record import Record, Timestamp
from perdure.core.results import Result

ItemStatus = Literal["queued", "running", "parked", "completed", "failed"]


class BatchProgress(Record):
    """How many items have each status."""

    total: int = 0
    queued: int = 0
    running: int = 0
    parked: int = 0
    """They wait for a person, a time or a host."""
    completed: int = 0
    failed: int = 0
    """They have ended in any other way than `completed`."""
    cost: float | None = None
    """In dollars, of the items that have ended. None if no model of theirs has a price."""

    @property
    def ended(self) -> int:
        """How many items have completed or failed."""
        return self.completed + self.failed

    @property
    def is_done(self) -> bool:
        """Whether every item has ended."""
        return self.ended == self.total

    def __str__(self) -> str:
        others = {name: getattr(self, name) for name in ("failed", "running", "parked", "queued")}
        counts = (f"{count:,} {name}" for name, count in others.items() if count)
        return ", ".join([f"{self.completed:,} of {self.total:,} completed", *counts])


class BatchInfo(Record):
    """What a batch was started with, and its progress."""

    id: str
    agent: str
    concurrency: int
    created_at: Timestamp
    owner: str | None = None
    labels: dict[str, str] = Field(default_factory=dict)
    progress: BatchProgress = BatchProgress()


class BatchItem(Record):
    """One input of a batch, and how far it has come."""

    index: int
    """Its place among the inputs, from 0."""
    session: str
    """It exists once the item has begun."""
    title: str | None = None
    """That of its session, which is the start of its input."""
    status: ItemStatus
    cost: float | None = None
    result: Result | None = None
    """Set once it has ended."""
