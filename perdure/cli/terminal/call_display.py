"""How tool calls, their results and the decisions about them are shown."""

import json
import re
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any

from perdure.cli.terminal.screen import Screen, command, count, exact, label_list, local_time
from perdure.contracts.public import PendingCall, Status
from perdure.core.arguments import dump_json, parse_arguments
from perdure.core.errors import InputRefused
from perdure.core.limits import Limits
from perdure.core.messages import CallState, Output, ResultState, TextBlock, blocks_of
from perdure.core.session_records import SessionInfo

_STATE_STYLES = {ResultState.SUCCESS: "green", ResultState.ERROR: "red"}
_PREVIEW_LINES, _PREVIEW_CHARS = 6, 600
# Only before a line that has something on it, so that blank lines cannot pad an input.
_LINE_START = re.compile(r"(?<=\n)(?=[ \t]*\S)")


def input_lines(raw: str) -> list[str]:
    """All of an input, a field to a line. Values stay JSON, so no two inputs look alike."""
    try:
        fields = parse_arguments(raw, Limits())
    except InputRefused:
        return [exact(raw)]
    return [exact(line) for field in fields.items() for line in _field_lines(*field)]


def _field_lines(key: str, value: Any) -> Iterator[str]:
    label = key if key.isidentifier() else json.dumps(key, ensure_ascii=False)
    first, *rest = _LINE_START.split(value) if isinstance(value, str) else [value]
    yield f"{label}: {dump_json(first)}"
    yield from (f"  {json.dumps(line, ensure_ascii=False)}" for line in rest)


def output_text(output: Output) -> str:
    return "\n".join(
        block.text if isinstance(block, TextBlock) else f"[{block.name or block.source.media_type}]"
        for block in blocks_of(output)
    )


def show_head(screen: Screen, name: str, call_id: str, note: str = "") -> None:
    screen.say(("● ", "cyan"), (exact(name), "bold"), (f"  {exact(call_id)}", "dim"), note)


def show_preview(screen: Screen, text: str, style: str = "") -> None:
    """The start of a text, and how much more there is. Never for what someone is to approve."""
    text = text.rstrip()
    head = "\n".join(text[:_PREVIEW_CHARS].split("\n")[:_PREVIEW_LINES])
    screen.quote([head] if head else [], style)
    if more := len(text) - len(head):
        screen.say(f"  … and {count(more, 'more character')}", style="dim")


def show_state(screen: Screen, state: ResultState, whose: str = "") -> None:
    screen.say("  → ", (state, _STATE_STYLES.get(state, "yellow")), (whose and f"  {whose}", "dim"))


def show_waiting(screen: Screen, call: PendingCall) -> int:
    """A call that waits, with every character of its input. Returns the input's height."""
    if call.is_question:
        question, options = call.question
        show_head(screen, call.name, call.id, "  waits for an answer")
        return screen.quote([question, *(f"{n}. {one}" for n, one in enumerate(options, 1))])
    need = "a result" if call.state == CallState.SUBMITTED else "approval"
    show_head(screen, call.name, call.id, f"  waits for {'a decision' if call.rerun else need}")
    height = screen.quote(input_lines(call.input))
    show_wait(screen, call.answered_by, call.reason)
    if call.outcome_unknown:
        screen.say("  It was started before, and may or may not have taken effect.", style="yellow")
    if call.deadline:
        deadline = datetime.fromtimestamp(call.deadline, UTC)
        screen.say(f"  It expires at {local_time(deadline)}.", style="dim")
    return height


def chosen(question: PendingCall, text: str) -> str:
    """An option may be given by the number that it is shown with, unless that is an option too."""
    _, options = question.question
    by_number = {str(n): one for n, one in enumerate(options, 1) if str(n) not in options}
    return by_number.get(text.strip(), text)


def show_wait(screen: Screen, role: str | None, reason: str | None) -> None:
    if reason:
        screen.say(("  Reason  ", "dim"), exact(reason))
    if role:
        screen.say(("  Role    ", "dim"), exact(role))


def show_origin(screen: Screen, call: PendingCall) -> None:
    """For a list, whose reader does not know the session."""
    facts = {"Agent": call.agent, "Owner": call.owner, "Labels": label_list(call.labels)}
    for name, value in facts.items():
        if value:
            screen.say((f"  {name:<8}", "dim"), exact(value))


def show_answers(screen: Screen, call: PendingCall) -> None:
    """The commands that answer a call."""
    ids, ways = (call.session, call.id), []
    if call.state == CallState.ASKING:
        rerun = ["--rerun", str(call.rerun)] if call.rerun else []
        ways += [command("approve", *ids, options=rerun), command("deny", *ids)]
    if call.state == CallState.SUBMITTED or call.outcome_unknown:
        ways.append(command("submit", *ids, "ANSWER" if call.is_question else "OUTPUT"))
    for way in ways:
        screen.say(f"  {way}", style="cyan")


def until(waiter: Status | SessionInfo) -> str:
    """What ends a wait that needs nobody's answer, if there is one."""
    if waiter.awaits_host:
        return f"host {waiter.awaits_host} is back"
    return local_time(waiter.wakes_at) if waiter.wakes_at else ""


def verdict(what: str, by: str | None, reason: str | None = None) -> str:
    return what + (f" by {by}" if by else "") + (f": {reason}" if reason else "")
