"""Commands that answer a reply, or say what became of a call."""

from typing import Annotated, Literal

from typer import Argument, BadParameter, Option, Typer

from perdure.cli import commands
from perdure.cli.arguments import values
from perdure.cli.arguments.shared import (
    AsJson,
    By,
    OfAgent,
    Offset,
    OfOwner,
    Session,
    WithLabels,
    execute,
)

group = Typer()

CallId = Annotated[str, Argument(metavar="CALL_ID", help="As `perdure pending` lists it.")]
InSession = Annotated[str | None, Argument(metavar="SESSION", help="Default: all sessions.")]
ForRoles = Annotated[
    list[str] | None,
    Option("--role", metavar="NAME", help="Only those that ask for this role. May be repeated."),
]
AnyLimit = Annotated[int | None, Option(min=1, metavar="N", help="How many to list. Default: all.")]
Version = Annotated[
    int | None,
    Option(min=0, metavar="N", help="Only if it is still as you saw it. `pending` gives N."),
]
_HAPPENED = "--happened/--did-not-happen"
EarlierHappened = Annotated[
    bool | None,
    Option(_HAPPENED, show_default=False, help="Also settle the earlier call, which is in doubt."),
]


@group.command()
def pending(
    session: InSession = None,
    owner: OfOwner = None,
    label: WithLabels = None,
    agent: OfAgent = None,
    role: ForRoles = None,
    limit: AnyLimit = None,
    offset: Offset = "0",
    as_json: AsJson = False,
) -> None:
    """List the calls that wait for someone, oldest first."""
    query = values.filters(owner, label, agent=agent, answered_by=role or None)
    execute(commands.lists.pending(session, query | {"limit": limit, "offset": offset}, as_json))


@group.command()
def approve(
    session: Session,
    call_id: CallId,
    input: Annotated[
        str | None, Option(metavar="JSON", help="An object that replaces the call's input.")
    ] = None,
    remember: Annotated[
        bool, Option("--remember", help="Allow such calls for the rest of the session.")
    ] = False,
    rerun: Annotated[
        int | None,
        Option(metavar="N", help="Run again a call that may have happened. `pending` gives N."),
    ] = None,
    version: Version = None,
    happened: EarlierHappened = None,
    by: By = None,
    as_json: AsJson = False,
) -> None:
    """Let a waiting call run.

    A call that is held, or has unread messages, needs --version. Without it, the call is shown and
    not approved.
    """
    edit = None if input is None else values.json_object(input, "--input")
    terms = {"input": edit, "remember": remember, "rerun": rerun, "happened": happened}
    execute(commands.answers.approve(session, call_id, terms, version, by, as_json))


@group.command()
def deny(
    session: Session,
    call_id: CallId,
    reason: Annotated[str | None, Option(metavar="TEXT", help="What the model is told.")] = None,
    version: Version = None,
    happened: EarlierHappened = None,
    by: By = None,
    as_json: AsJson = False,
) -> None:
    """Refuse a waiting call."""
    terms = {"reason": reason, "version": version, "happened": happened}
    execute(commands.answers.deny(session, call_id, terms, by, as_json))


@group.command()
def submit(
    session: Session,
    call_id: CallId,
    output: Annotated[
        str | None, Argument(metavar="OUTPUT", help="The result, as text, or - for stdin.")
    ] = None,
    file: Annotated[
        str | None, Option("--file", "-f", metavar="PATH", help="Read the result from a file.")
    ] = None,
    state: Annotated[
        Literal["success", "error", "denied", "interrupted"], Option(help="How the call ended.")
    ] = "success",
    by: By = None,
    as_json: AsJson = False,
) -> None:
    """Give a waiting call its result.

    This is for an external call, or one that waits because it may have happened. For that one, any
    --state but success says that it did not.
    """
    if (output is None) == (file is None):
        raise BadParameter("Give one of OUTPUT, - and --file.")
    from perdure.cli.terminal.user_input import read_text

    text = read_text(file or "-") if output is None or output == "-" else output
    execute(commands.answers.submit(session, call_id, text, state, by, as_json))


@group.command()
def unsettled(
    session: InSession = None,
    owner: OfOwner = None,
    label: WithLabels = None,
    agent: OfAgent = None,
    role: ForRoles = None,
    limit: AnyLimit = None,
    offset: Offset = "0",
    as_json: AsJson = False,
) -> None:
    """List the calls that may have happened, oldest first."""
    query = values.filters(owner, label, agent=agent, answered_by=role or None)
    execute(commands.lists.unsettled(session, query | {"limit": limit, "offset": offset}, as_json))


@group.command()
def settle(
    session: Session,
    call_id: Annotated[str, Argument(metavar="CALL_ID", help="As `perdure unsettled` lists it.")],
    happened: Annotated[
        bool | None, Option(_HAPPENED, show_default=False, help="What you have found out.")
    ] = None,
    output: Annotated[
        str | None, Option(metavar="TEXT", help="What came of it, such as a receipt.")
    ] = None,
    by: By = None,
    as_json: AsJson = False,
) -> None:
    """Say whether a call in doubt took effect.

    If it did, the calls that it holds do not run. If it did not, they are judged by their own
    permissions, and so may run at once.
    """
    if happened is None:
        raise BadParameter("Give --happened or --did-not-happen.")
    execute(commands.answers.settle(session, call_id, happened, output, by, as_json))


@group.command()
def interrupt(
    session: Session,
    everything: Annotated[
        bool,
        Option("--all", help="Also take back the unread messages, so that no next reply starts."),
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Stop a session's open reply, if it has one."""
    execute(commands.answers.interrupt(session, everything, as_json))
