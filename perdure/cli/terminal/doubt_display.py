"""How calls that may have happened are shown, with the commands that settle them."""

from collections.abc import Sequence

from perdure.cli.terminal.call_display import (
    MAY_HAVE_HAPPENED,
    input_lines,
    show_facts,
    show_head,
    show_late_result,
    show_preview,
)
from perdure.cli.terminal.screen import Screen, command, count, local_time
from perdure.core.records.session_records import UnsettledCall


def show_unsettled(screen: Screen, call: UnsettledCall) -> None:
    show_head(screen, call.name, call.id, f"  {MAY_HAVE_HAPPENED}")
    screen.quote(input_lines(call.input))
    facts = {"Cause": call.cause, "Since": local_time(call.since), "Role": call.answered_by}
    show_facts(screen, facts)
    show_late_result(screen, call.late_result)


def show_settlements(screen: Screen, call: UnsettledCall) -> None:
    """The commands that settle a call."""
    for option in ("--happened", "--did-not-happen"):
        screen.say(f"  {command('settle', call.session, call.id, options=[option])}", style="cyan")


def warn_of(screen: Screen, calls: Sequence[UnsettledCall]) -> None:
    """Warn, at the end of a command, of the calls that it has left in doubt."""
    if calls:
        many = count(len(calls), "call")
        screen.say(f"{many} {MAY_HAVE_HAPPENED}. Find out, and then say so:", style="bold yellow")
    for call in calls:
        show_head(screen, call.name, call.id)
        show_preview(screen, "\n".join(input_lines(call.input)))
        show_settlements(screen, call)
