"""Whether a valid call may go ahead: its permissions, its holds, and any unread message."""

from collections.abc import Sequence

from perdure.activities.tool.call_attempt import CallAttempt
from perdure.activities.tool.permission_check import PermissionCheck
from perdure.core import calls
from perdure.core.base_record import Json
from perdure.core.calls import Change
from perdure.core.safety.effects import effect_key
from perdure.core.safety.holds import MOST_SHOWN, Effect, Proposal, cleared_by_approval, holding
from perdure.core.waits import Hold, WaitKind
from perdure.runtime.cancellation_guards import as_ordinary_failures
from perdure.tools.base import Tool


async def admit(attempt: CallAttempt, tool: Tool, input: Json) -> Change | None:
    """What becomes of the call, if it may not go ahead.

    This runs before every claim, also for a call that a person has approved. A rule may have been
    deployed, or an earlier call have fallen into doubt, while that call waited.
    """
    call, grounds = attempt.call, attempt.inputs.grounds
    check = PermissionCheck(attempt.agents, attempt.ctx, grounds, tool, input)
    # Whoever approves a rerun has decided about a repeat, and a tool that was entered has begun.
    is_new = not (call.was_entered or call.rerun)
    is_unapproved = is_new and not call.was_approved
    proposal, holders = None, []
    if is_new and not call.read_only:
        key = effect_key(call.name, call.input, tool.input_schema)
        keys = frozenset([key, effect_key(call.name, call.input)])
        proposal = Proposal(call.input, keys, check.subject())
        call = call.but(
            input_keys=tuple(dict.fromkeys([*call.input_keys, key])),
            subject=proposal.subject,
            may_fail_halfway=tool.may_fail_halfway,
        )
        holders = holding(proposal, grounds.earlier)
    if call.was_approved and {holder.ref for holder in holders} <= {*call.holders}:
        holders = []

    verdict = await check.decide(holders)
    if not call.was_approved:  # the role that may settle it, should it fall into doubt
        call = call.but(answered_by=verdict.answered_by)
    attempt.call = call
    if verdict.behavior == "deny":
        return calls.deny(call, verdict.reason)
    if verdict.behavior == "ask" and (holders or is_unapproved):
        wait = attempt.wait(tool, WaitKind.APPROVAL, verdict.answered_by)
        hold = _hold(proposal, holders) if proposal and holders else None
        wait = wait.but(reason=verdict.reason, hold=hold)
        return calls.ask(call, check.suggested_rules(), wait)
    has_effect = tool._leads_to_effects or not call.read_only
    if grounds.has_unread and has_effect and is_unapproved:
        return calls.give_way_to_message(call)
    return None


def _hold(call: Proposal, holders: Sequence[Effect]) -> Hold:
    return Hold(
        shown=tuple(holder.shown() for holder in holders[:MOST_SHOWN]),
        holders=tuple(holder.ref for holder in holders),
        clears=tuple(holder.ref for holder in cleared_by_approval(call, holders)),
    )


async def is_still_admitted(attempt: CallAttempt, tool: Tool, input: Json) -> bool:
    """After a wait for a rate limit, in which the tool's own answer may have changed."""
    try:
        with as_ordinary_failures():
            return await admit(attempt, tool, input) is None
    except Exception:  # judging the call again reports it
        return False
