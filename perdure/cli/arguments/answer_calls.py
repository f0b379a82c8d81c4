"""Commands that answer a reply."""

from typing import Annotated, Literal

from typer import Argument, BadParameter, Option, Typer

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

commands = Typer()

CallId = Annotated[str, Argument(metavar="CALL_ID", help="As `perdure pending` lists it.")]


@commands.command()
def pending(
    session: Annotated[
        str | None, Argument(metavar="SESSION", help="Default: all sessions.")
    ] = None,
    owner: OfOwner = None,
    label: WithLabels = None,
    agent: OfAgent = None,
    role: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="Only those that ask for this role. May be repeated."),
    ] = None,
    limit: Annotated[
        int | None, Option(min=1, metavar="N", help="How many to list. Default: all.")
    ] = None,
    offset: Offset = 0,
    as_json: AsJson = False,
) -> None:
    """List the calls that wait for someone, oldest first."""
    from perdure.cli.commands import lists, paging
    from perdure.cli.terminal import user_input

    filters = {
        "owner": owner,
        "labels": user_input.labels(label),
        "agent": agent,
        "answered_by": role or None,
    }
    execute(lists.pending(session, paging.Page(limit, offset, filters), as_json))


@commands.command()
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
        Option(metavar="N", help="Run again a call that may have run. `pending` gives N."),
    ] = None,
    by: By = None,
    as_json: AsJson = False,
) -> None:
    """Let a waiting call run."""
    from perdure.cli.commands import answer_and_interrupt
    from perdure.cli.terminal import user_input

    edit = None if input is None else user_input.json_object(input, "--input")
    answer = {"confirmed": True, "input": edit, "remember": remember, "rerun": rerun}
    execute(answer_and_interrupt.send(session, call_id, answer, by, "Approved", as_json))


@commands.command()
def deny(
    session: Session,
    call_id: CallId,
    reason: Annotated[str | None, Option(metavar="TEXT", help="What the model is told.")] = None,
    by: By = None,
    as_json: AsJson = False,
) -> None:
    """Refuse a waiting call."""
    from perdure.cli.commands import answer_and_interrupt

    answer = {"confirmed": False, "reason": reason}
    execute(answer_and_interrupt.send(session, call_id, answer, by, "Denied", as_json))


@commands.command()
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

    This is for an external call, or one whose outcome is unknown.
    """
    if (output is None) == (file is None):
        raise BadParameter("Give one of OUTPUT, - and --file.")
    from perdure.cli.commands import answer_and_interrupt
    from perdure.cli.terminal import user_input

    text = user_input.read_text(file or "-") if output in (None, "-") else output
    answer = {"output": text, "state": state}
    execute(
        answer_and_interrupt.send(session, call_id, answer, by, "Submitted the result of", as_json)
    )


@commands.command()
def interrupt(session: Session, as_json: AsJson = False) -> None:
    """Stop a session's open reply, if it has one."""
    from perdure.cli.commands import answer_and_interrupt

    execute(answer_and_interrupt.interrupt(session, as_json))
