"""What an inbox asks of its reader: one task for each answer that is needed."""

from collections.abc import Sequence

from perdure.contracts.public import PendingCall
from perdure.core.session_records import UnsettledCall

Task = PendingCall | UnsettledCall


def tasks_of(waiting: Sequence[PendingCall], doubts: Sequence[UnsettledCall]) -> list[Task]:
    """Oldest first. A doubt that holds a waiting call is settled with it, so they are one task."""
    holding = {earlier.ref for call in waiting for earlier in call.held_by}
    alone = [doubt for doubt in doubts if (doubt.session, doubt.id) not in holding]
    tasks: list[Task] = [*waiting, *alone]
    return sorted(tasks, key=lambda task: task.since.timestamp() if task.since else 0)
