"""Commands for batches and schedules."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option, Typer

from perdure.cli import commands
from perdure.cli.arguments import values
from perdure.cli.arguments.run_agents import Agent, Labels
from perdure.cli.arguments.shared import App, AsJson, Limit, Offset, OfOwner, WithLabels, execute

group = Typer()

Owner = Annotated[str | None, Option(metavar="NAME", help="Whose sessions it makes.")]


@group.command()
def batch(
    app: App,
    file: Annotated[
        str,
        Argument(metavar="FILE", help="CSV, a workbook, JSON Lines or a JSON array; - for stdin."),
    ],
    agent: Agent = None,
    output: Annotated[
        Path | None,
        Option(
            "--output",
            "-o",
            metavar="FILE",
            help="For results: .csv, or JSON Lines. Default: stdout.",
        ),
    ] = None,
    concurrency: Annotated[int, Option(min=1, metavar="N", help="How many run at once.")] = 10,
    id: Annotated[
        str | None, Option("--id", metavar="ID", help="Default: made from the agent and the items.")
    ] = None,
    retry_failed: Annotated[
        bool, Option("--retry-failed", help="Resume the items that failed before.")
    ] = False,
    owner: Owner = None,
    label: Labels = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Print the items as they are read, and start nothing.")
    ] = False,
    sheet: Annotated[str | None, Option(metavar="NAME", help="The workbook's sheet.")] = None,
    rows: Annotated[
        str | None, Option(metavar="FROM-TO", help="The table, from its header: 3-120, or 3-.")
    ] = None,
    dates: Annotated[
        Literal["dmy", "mdy", "text"] | None, Option(help="How to read 01/02/2030.")
    ] = None,
    decimal: Annotated[
        Literal["point", "comma", "text"] | None, Option(help="The decimal mark, for 1.234.")
    ] = None,
    encoding: Annotated[
        str | None, Option(metavar="NAME", help="Such as windows-1252. Default: detected.")
    ] = None,
) -> None:
    """Run an agent on each row or line of a file.

    Starts a server and a worker if none is running. The same command again takes up the same
    batch, and runs no item twice. The results are in the order of the file.
    """
    reading = commands.batch_file.FileOptions(
        sheet=sheet, rows=rows, dates=dates, decimal=decimal, encoding=encoding
    )
    items = commands.batch_file.read(file, reading)
    details = values.details(owner, label, None)
    output = commands.batch_results.check_output(output, file)
    if dry_run:
        commands.batch.preview(items)
        return
    options = commands.batch.BatchOptions(agent, output, concurrency, id, retry_failed, details)
    execute(commands.batch.run(values.app(app), items, options))


@group.command()
def batches(
    owner: OfOwner = None,
    label: WithLabels = None,
    limit: Limit = 50,
    offset: Offset = "0",
    as_json: AsJson = False,
) -> None:
    """List batches and their progress, newest first."""
    query = values.filters(owner, label, limit=limit, offset=offset)
    execute(commands.jobs.batches(query, as_json))


@group.command()
def cancel_batch(
    id: Annotated[str, Argument(metavar="ID", help="As `perdure batches` lists it.")],
    as_json: AsJson = False,
) -> None:
    """Stop a batch. Its unfinished items count as failed."""
    execute(commands.jobs.cancel_batch(id, as_json))


@group.command()
def schedule(
    id: Annotated[str, Argument(metavar="ID", help="Its name. The same again updates it.")],
    agent: Annotated[str, Argument(metavar="AGENT", help="The name of one that a worker serves.")],
    text: Annotated[str, Argument(metavar="TEXT", help="The message, or - for stdin.")],
    cron: Annotated[str | None, Option(metavar="LINE", help="Such as '30 6 * * mon-fri'.")] = None,
    every: Annotated[str | None, Option(metavar="AGE", help="Such as 15m or 1d.")] = None,
    at: Annotated[
        str | None, Option(metavar="WHEN", help="Once: a time such as 2030-01-31T09:00.")
    ] = None,
    timezone: Annotated[
        str | None, Option(metavar="ZONE", help="Such as Europe/Berlin. Default: UTC.")
    ] = None,
    session: Annotated[
        str | None,
        Option("--session", "-s", metavar="ID", help="Queue on this one. Default: a new one each."),
    ] = None,
    overlap: Annotated[
        bool, Option("--overlap", help="Fire even while the last reply is running.")
    ] = False,
    owner: Owner = None,
    label: Labels = None,
    as_json: AsJson = False,
) -> None:
    """Send an agent a message at set times.

    It fires while a server and a worker run, as under `perdure dev APP`.
    """
    options = {
        "cron": cron,
        "every": None if every is None else values.duration(every, "--every"),
        "at": None if at is None else values.time(at, "--at"),
        "timezone": timezone,
        "session": session,
        "overlap": overlap,
        "owner": owner,
        "labels": values.labels(label),
    }
    execute(commands.jobs.schedule(id, agent, values.text_or_stdin(text), options, as_json))


@group.command()
def schedules(
    owner: OfOwner = None,
    label: WithLabels = None,
    limit: Limit = 50,
    offset: Offset = "0",
    as_json: AsJson = False,
) -> None:
    """List schedules and their next firings."""
    query = values.filters(owner, label, limit=limit, offset=offset)
    execute(commands.jobs.schedules(query, as_json))


@group.command()
def unschedule(
    id: Annotated[str, Argument(metavar="ID", help="As `perdure schedules` lists it.")],
    as_json: AsJson = False,
) -> None:
    """Remove a schedule."""
    execute(commands.jobs.unschedule(id, as_json))
