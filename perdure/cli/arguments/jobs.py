"""Commands for batches and schedules."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

from perdure.cli.arguments.run_agents import Agent, Labels
from perdure.cli.arguments.shared import App, AsJson, Limit, Offset, OfOwner, WithLabels, execute

commands = Typer()

Owner = Annotated[str | None, Option(metavar="NAME", help="Whose sessions it makes.")]


@commands.command()
def batch(
    app: App,
    file: Annotated[
        str,
        Argument(metavar="FILE", help="JSON Lines, or - for stdin: a string or an object a line."),
    ],
    agent: Agent = None,
    output: Annotated[
        Path | None,
        Option("--output", "-o", metavar="FILE", help="Where the results go. Default: stdout."),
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
) -> None:
    """Run an agent on each line of a file.

    Starts a server and a worker if none is running. The same command again takes up the same
    batch, and runs no item twice. The results are JSON Lines, in the order of the file.
    """
    from perdure.cli.commands import batch, batch_file
    from perdure.cli.process import app_loading
    from perdure.cli.terminal import user_input

    lines = batch_file.read(file)
    details = user_input.session_details(owner, label, None)
    options = batch.BatchOptions(
        agent, batch.check_output(output, file), concurrency, id, retry_failed, details
    )
    execute(batch.run(app_loading.load(app), lines, options))


@commands.command()
def batches(
    owner: OfOwner = None,
    label: WithLabels = None,
    limit: Limit = 50,
    offset: Offset = "0",
    as_json: AsJson = False,
) -> None:
    """List batches and their progress, newest first."""
    from perdure.cli.commands import jobs
    from perdure.cli.terminal import user_input

    filters = {"owner": owner, "labels": user_input.labels(label)}
    execute(jobs.batches(filters | {"limit": limit, "offset": offset}, as_json))


@commands.command()
def cancel_batch(
    id: Annotated[str, Argument(metavar="ID", help="As `perdure batches` lists it.")],
    as_json: AsJson = False,
) -> None:
    """Stop a batch. Its unfinished items count as failed."""
    from perdure.cli.commands import jobs

    execute(jobs.cancel_batch(id, as_json))


@commands.command()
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
    from perdure.cli.commands import jobs
    from perdure.cli.terminal import user_input

    options = {
        "cron": cron,
        "every": None if every is None else user_input.duration(every, "--every"),
        "at": None if at is None else user_input.time(at, "--at"),
        "timezone": timezone,
        "session": session,
        "overlap": overlap,
        "owner": owner,
        "labels": user_input.labels(label),
    }
    message = user_input.read_text("-") if text == "-" else text
    execute(jobs.schedule(id, agent, message, options, as_json))


@commands.command()
def schedules(
    owner: OfOwner = None,
    label: WithLabels = None,
    limit: Limit = 50,
    offset: Offset = "0",
    as_json: AsJson = False,
) -> None:
    """List schedules and their next firings."""
    from perdure.cli.commands import jobs
    from perdure.cli.terminal import user_input

    filters = {"owner": owner, "labels": user_input.labels(label)}
    execute(jobs.schedules(filters | {"limit": limit, "offset": offset}, as_json))


@commands.command()
def unschedule(
    id: Annotated[str, Argument(metavar="ID", help="As `perdure schedules` lists it.")],
    as_json: AsJson = False,
) -> None:
    """Remove a schedule."""
    from perdure.cli.commands import jobs

    execute(jobs.unschedule(id, as_json))
