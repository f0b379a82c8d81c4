"""Commands that tell what happened. They need no server."""

from typing import Annotated, Literal

from typer import Option, Typer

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

commands = Typer()


@commands.command()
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
    from perdure.cli.commands import lists
    from perdure.cli.terminal import user_input

    filters = {"owner": owner, "labels": user_input.labels(label), "agent": agent, "status": status}
    execute(lists.sessions(filters | {"limit": limit, "offset": offset}, as_json))


@commands.command()
def show(session: Session, as_json: AsJson = False) -> None:
    """Show a transcript, its approvals and its usage."""
    from perdure.cli.commands import show

    execute(show.show(session, as_json))


@commands.command()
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
    from perdure.cli.commands import lists

    execute(lists.events(session, reply, after, follow, as_json))


@commands.command()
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
    from perdure.cli.commands import lists
    from perdure.cli.terminal import user_input

    filters = {
        "since": user_input.moment(since, "--since"),
        "until": user_input.moment(until, "--until"),
        "owner": owner,
        "labels": user_input.labels(label),
    }
    execute(lists.usage(list(dict.fromkeys(by or ())), filters, as_json))
