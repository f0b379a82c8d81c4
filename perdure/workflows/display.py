"""What a reply shows in the Temporal web UI."""

import json
import shlex

from temporalio import workflow
from temporalio.common import SearchAttributeKey

with workflow.unsafe.imports_passed_through():
    from perdure import contracts
    from perdure.contracts import PendingCall, Signal, Status
    from perdure.core.markdown import code, code_block
    from perdure.core.messages import CallState

AGENT = SearchAttributeKey.for_keyword(contracts.AGENT_ATTRIBUTE)
STATUS = SearchAttributeKey.for_keyword(contracts.STATUS_ATTRIBUTE)
_MOST_SHOWN = 10


def status_label(status: Status) -> str:
    """The value of the status search attribute."""
    states = {call.state for call in status.pending}
    if CallState.ASKING in states:
        return "waiting_for_approval"
    return "waiting_for_result" if states else status.finished_reason or "running"


def details(agent: str, asked: str, status: Status) -> str:
    """Markdown for the run's current details."""
    lines = [f"Agent {code(agent)} was asked {code(asked)}" if asked else f"Agent {code(agent)}"]
    for call in status.pending[:_MOST_SHOWN]:
        lines += _waiting(call)
    if len(status.pending) > _MOST_SHOWN:
        lines.append(f"{len(status.pending) - _MOST_SHOWN} more wait; the query `status` has all.")
    if status.refusals:
        lines.append(f"Last refused: {code(status.refusals[-1])}")
    return "\n\n".join(lines)


def _waiting(call: PendingCall) -> list[str]:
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
    command = f"temporal workflow signal -w {shlex.quote(call.session)} --name {signal.value}"
    cut = ["The input is cut short here. `perdure pending` shows all of it."]
    return [
        f"**{heading}** {code(call.name)}",
        code_block(call.input),
        *(cut if call.truncated else []),
        f"Answer with the signal `{signal.value}`:",
        code_block(f"{command} \\\n  -i {shlex.quote(json.dumps(answer))}"),
    ]
