"""What a reply shows in the Temporal web UI."""

import json

from temporalio import workflow
from temporalio.common import SearchAttributeKey

with workflow.unsafe.imports_passed_through():
    from perdure.contracts.public import (
        AGENT_ATTRIBUTE,
        STATUS_ATTRIBUTE,
        PendingCall,
        Signal,
        Status,
    )
    from perdure.core.markdown_escaping import code, excerpt, label
    from perdure.core.messages import CallState
    from perdure.core.state import CallOutline

AGENT = SearchAttributeKey.for_keyword(AGENT_ATTRIBUTE)
STATUS = SearchAttributeKey.for_keyword(STATUS_ATTRIBUTE)
_MOST_SHOWN = 10


def status_label(status: Status) -> str:
    """The value of the status search attribute."""
    states = {call.state for call in status.pending}
    if CallState.ASKING in states:
        return "waiting_for_approval"
    return "waiting_for_result" if states else status.finished_reason or "running"


def call_summary(call: CallOutline) -> str:
    if call.child:
        return f"take the answer of {label(call.child.agent)}"
    # A pending call may yet be denied or put to a person, so do not say that it runs.
    verb = "request" if call.state == CallState.PENDING else "run approved"
    return f"{verb} {label(call.name)} {excerpt(call.input)}"


def details(agent: str, asked: str, status: Status) -> str:
    """Markdown for the run's current details. The UI's pane is small, so what waits comes first."""
    paragraphs = [_waiting(call) for call in status.pending[:_MOST_SHOWN]]
    if (hidden := len(status.pending) - _MOST_SHOWN) > 0:
        paragraphs.append(f"{hidden} more wait. The query `status` has them all.")
    if status.refusals:
        paragraphs.append(f"Last refused: {code(status.refusals[-1])}")
    paragraphs.append(f"Agent {code(agent)}" + (f" was asked {code(asked)}" if asked else ""))
    return "\n\n".join(paragraphs)


def _waiting(call: PendingCall) -> str:
    answer: dict[str, object] = {"call_id": call.id}
    if call.state == CallState.SUBMITTED:
        signal, heading = Signal.EXTERNAL_RESULT, "Waiting for the result of"
        answer["output"] = "..."
    else:
        signal, heading = Signal.CONFIRM, "Waiting for approval of"
        answer["confirmed"] = True
    if call.outcome_unknown:
        heading = "May already have run. Waiting for approval to repeat"
        answer["rerun"] = call.rerun
    # Inline code wraps, where a code block would hide the end of a long line.
    cut = " (**cut short**: `perdure pending` shows all of it)" if call.truncated else ""
    return (
        f"**{heading}** {code(call.name)} with {code(call.input)}{cut}. "
        f"Answer with the signal `{signal.value}` and the input {code(json.dumps(answer))}"
    )
