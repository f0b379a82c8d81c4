"""Commands for whoever operates Perdure."""

from typing import Annotated

from typer import Option, Typer

from perdure.cli.commands.shared import AsJson, OptionalApp, Session, execute

commands = Typer()


@commands.command()
def delete(
    session: Session,
    yes: Annotated[bool, Option("--yes", "-y", help="Do not ask first.")] = False,
    as_json: AsJson = False,
) -> None:
    """Erase an idle session, in the store and Temporal."""
    from perdure.cli import housekeeping

    execute(housekeeping.delete(session, yes, as_json))


@commands.command()
def prune(
    older_than: Annotated[
        str, Option(metavar="AGE", help="A number and one of s, m, h, d and w.")
    ] = "30d",
    as_json: AsJson = False,
) -> None:
    """Drop old replies' events, and keep transcripts."""
    from perdure.cli import housekeeping, inputs

    execute(housekeeping.prune(inputs.duration(older_than, "--older-than"), as_json))


@commands.command()
def doctor(app: OptionalApp = None, as_json: AsJson = False) -> None:
    """Check the server, store, workers and keys.

    With APP, also checks that it loads, that its models have their keys, and that its agents are
    served. Changes nothing. The exit code is 1 if anything is broken.
    """
    from perdure.cli import checkup

    execute(checkup.doctor(checkup.check_app(app), as_json))
