"""Commands that tell what happened. They need no server."""

from typing import Annotated

from typer import Option, Typer

from perdure.cli.arguments.shared import AsJson, Session, execute

commands = Typer()


@commands.command()
def sessions(
    limit: Annotated[int, Option(min=1, metavar="N", help="How many to list.")] = 50,
    offset: Annotated[int, Option(min=0, metavar="N", help="How many to skip.")] = 0,
    as_json: AsJson = False,
) -> None:
    """List sessions, newest first."""
    from perdure.cli.commands import lists

    execute(lists.sessions(limit, offset, as_json))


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
