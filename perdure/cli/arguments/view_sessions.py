"""Commands that tell what happened. They need no server."""

from typing import Annotated, Literal

from typer import Option, Typer

from perdure.cli import commands
from perdure.cli.arguments import values
from perdure.cli.arguments.shared import (
    AsJson,
    Limit,
    OfAgent,
    Offset,
    OfOwner,
    Session,
    WithLabels,
    execute,
)

group = Typer()


@group.command()
def sessions(
    owner: OfOwner = None,
    label: WithLabels = None,
    agent: OfAgent = None,
    status: Annotated[
        Literal["running", "waiting", "ended"] | None, Option(help="Only those in this state.")
    ] = None,
    limit: Limit = 50,
    offset: Offset = "0",
    as_json: AsJson = False,
) -> None:
    """List sessions, newest first."""
    query = values.filters(owner, label, agent=agent, status=status, limit=limit, offset=offset)
    execute(commands.lists.sessions(query, as_json))


@group.command()
def show(session: Session, as_json: AsJson = False) -> None:
    """Show a transcript, its approvals and its usage."""
    execute(commands.show.show(session, as_json))


@group.command()
def events(
    session: Session,
    follow: Annotated[bool, Option("--follow", "-f", help="Go on until the reply ends.")] = False,
    after: Annotated[int, Option(min=0, metavar="OFFSET", help="Start past this event.")] = 0,
    reply: Annotated[
        str | None, Option(metavar="ID", help="Which reply. Default: the latest.")
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object a line.")] = False,
) -> None:
    """Print a reply's events."""
    execute(commands.lists.events(session, reply, after, follow, as_json))


@group.command()
def usage(
    by: Annotated[
        list[str] | None,
        Option(metavar="GROUP", help="owner, agent, model, day or labels.NAME. May be repeated."),
    ] = None,
    since: Annotated[
        str | None, Option(metavar="WHEN", help="A date or time, in UTC, or an age such as 7d.")
    ] = None,
    until: Annotated[
        str | None, Option(metavar="WHEN", help="The first moment that is left out.")
    ] = None,
    owner: OfOwner = None,
    label: WithLabels = None,
    as_json: AsJson = False,
) -> None:
    """Sum the tokens and cost of model calls."""
    start, end = values.moment(since, "--since"), values.moment(until, "--until")
    filters = values.filters(owner, label, since=start, until=end)
    execute(commands.lists.usage(list(dict.fromkeys(by or ())), filters, as_json))
