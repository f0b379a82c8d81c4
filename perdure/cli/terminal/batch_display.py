"""The progress of a batch or a replay: a bar at a terminal, and otherwise a line now and then."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

from perdure.cli.terminal.screen import err
from perdure.core.costs import dollars
from perdure.core.records.batch_records import BatchProgress
from perdure.core.records.replay_records import ReplayProgress

_Progress = BatchProgress | ReplayProgress
_SECONDS_A_LINE = 10


@contextmanager
def progress_bar(
    id: str, kind: str = "Batch", *, sums_up: bool = True
) -> Iterator[Callable[[_Progress], None]]:
    """Show the progress for as long as the block runs. Gives the function that updates it."""
    err.say(f"{kind} ", (id, "bold"))
    columns = (BarColumn(24), TextColumn("{task.description}", markup=False), TimeRemainingColumn())
    bar = Progress(*columns, console=err, transient=True, redirect_stdout=False)
    bar.disable = not err.is_terminal
    task, summary, said_at = bar.add_task("", total=None), "", time.monotonic()

    def show(progress: _Progress) -> None:
        nonlocal summary, said_at
        summary = "  ".join(filter(None, [str(progress), dollars(progress)]))
        bar.update(task, total=progress.total, completed=progress.ended, description=summary)
        if not err.is_terminal and time.monotonic() - said_at > _SECONDS_A_LINE:
            said_at = time.monotonic()
            err.say(summary)

    try:
        with bar:
            yield show
    finally:
        if sums_up:
            err.say(summary)
