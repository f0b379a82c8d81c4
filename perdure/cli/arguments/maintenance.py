"""Commands for whoever operates Perdure."""

from typing import Annotated

from typer import BadParameter, Option, Typer

from perdure.cli import commands
from perdure.cli.arguments import values
from perdure.cli.arguments.shared import AsJson, OptionalApp, Session, execute

group = Typer()


@group.command()
def fork(
    session: Session,
    before: Annotated[
        str | None,
        Option(metavar="ID", help="The first message or call to leave out, as `show` lists it."),
    ] = None,
    to: Annotated[str | None, Option(metavar="ID", help="The new session's name.")] = None,
    owner: Annotated[
        str | None,
        Option(metavar="NAME", help="Whose it is. Default: yours, if the session has an owner."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Copy a session, or the start of it, and print the new one's id."""
    execute(commands.maintenance.fork(session, before, to, owner, as_json))


@group.command()
def release(session: Session, as_json: AsJson = False) -> None:
    """Free a session from the host that runs its tools."""
    execute(commands.maintenance.release(session, as_json))


@group.command()
def delete(
    session: Session,
    yes: Annotated[bool, Option("--yes", "-y", help="Do not ask first.")] = False,
    stop: Annotated[
        bool, Option("--stop", help="First stop its open reply and its queued messages.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Erase a session, in the store and Temporal."""
    execute(commands.maintenance.delete(session, yes, stop, as_json))


@group.command()
def prune(
    older_than: Annotated[
        str, Option(metavar="AGE", help="A number and one of s, m, h, d and w.")
    ] = "30d",
    as_json: AsJson = False,
) -> None:
    """Drop old replies' events, and keep transcripts."""
    execute(commands.maintenance.prune(values.duration(older_than, "--older-than"), as_json))


@group.command()
def doctor(
    app: OptionalApp = None,
    models: Annotated[
        bool, Option("--models", help="Make one small, billed call to each model of APP.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Check the server, store, workers, keys and calls in doubt.

    With APP, also checks that it loads, that its models have their keys, that its rules name its
    tools, and that its agents are served. Calls no tool, and no model without --models. The exit
    code is 1 if anything is broken.
    """
    if models and app is None:
        raise BadParameter("--models needs an APP, as in: perdure doctor app.py --models")
    execute(commands.doctor.doctor(commands.doctor.check_app(app, models), as_json))
