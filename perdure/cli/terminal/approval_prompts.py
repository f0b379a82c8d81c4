"""What to do about a call that waits: ask at the terminal, approve it, or leave it."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from perdure.background import first_of
from perdure.cli.terminal import call_display, prompts, user_input
from perdure.cli.terminal.event_display import View
from perdure.cli.terminal.screen import command, err
from perdure.client import Reply
from perdure.contracts.public import PendingCall, Status
from perdure.core.base_record import Json
from perdure.core.errors import InputRefused
from perdure.core.messages import CallState, ToolCallBlock

_LATER = {"later": "Leave it waiting. It can be answered from any shell."}
_DENY = {"no": "Deny it, and tell the model why."}
_SUBMIT = {"submit": "Type its result.", "fail": "Type the error that it ended with."}


class _Settled(Exception):
    """The call stopped waiting while the question was open."""


async def find_waiting(reply: Reply, request: ToolCallBlock) -> PendingCall | None:
    """The call, if it still waits for what this request asked."""
    for call in (await reply.status()).pending:
        if (call.id, call.state, call.rerun) == (request.id, request.state, request.rerun):
            return call
    return None


@dataclass(frozen=True)
class Decider:
    yes: bool
    """Whether to approve without asking. That never covers running a call again."""
    by: str | None
    steer: Callable[[str], Awaitable[object]] | None = None
    """Sends the open reply a message."""
    reads_pipe: bool = False
    """Whether the next line of stdin answers a question."""

    async def decide(self, reply: Reply, request: ToolCallBlock, view: View) -> bool:
        """Deal with a request, and say whether its call is left waiting."""
        if not (call := await find_waiting(reply, request)):
            return False
        height = view.present(call)
        try:
            if self.yes and call.state == CallState.ASKING and not call.rerun:
                answer: Json | None = {"confirmed": True}
            elif call.is_question and self.reads_pipe:
                line = await user_input.read_message()
                answer = None if line is None else {"output": call_display.chosen(call, line)}
            elif prompts.can_ask():
                _warn_if_tall(call, height)
                answer = await first_of(_ask(call, request), _until_settled(reply, request))
            else:
                answer = None
            if answer:
                await reply.answer([answer | {"call_id": call.id, "by": self.by}])
        except _Settled:
            err.say("  It no longer waits for you.", style="yellow")
            return False
        except InputRefused as refusal:
            err.say(f"  {refusal}", style="yellow")
            return await find_waiting(reply, request) is not None
        return answer is None

    async def wait_out(self, reply: Reply, status: Status, view: View) -> bool:
        """Offer to wake a reply from a long sleep, and say whether it is left as it is."""
        if status.awaits_host or not (self.steer and prompts.can_ask()):
            return True
        view.pause()
        until = call_display.until(status)
        err.say(f"  Asleep until {until}. A message wakes it, and Ctrl-D leaves.", style="dim")

        async def moved_on() -> str:
            while (await reply.status()).wakes_at == status.wakes_at:
                await asyncio.sleep(0.2)
            return ""

        try:
            if text := await first_of(_ask_for_text("> "), moved_on()):
                await self.steer(text)
        except EOFError:
            return True
        return False


async def _ask_for_text(prompt: str) -> str:
    while not (text := await prompts.ask(prompt)).strip():
        pass
    return text


def _warn_if_tall(call: PendingCall, height: int) -> None:
    if height > err.height - 5:
        err.say(
            f"  The input takes {height:,} lines, and begins above this screen. Scroll up, or see "
            f"`{command('pending', call.session)} | less`.",
            style="bold yellow",
        )


async def _until_settled(reply: Reply, request: ToolCallBlock) -> None:
    while await find_waiting(reply, request):
        await asyncio.sleep(0.2)
    raise _Settled


async def _ask(call: PendingCall, request: ToolCallBlock) -> Json | None:
    try:
        if call.is_question:
            return {"output": call_display.chosen(call, await _ask_for_text("Answer: "))}
        match await prompts.choose(*_question(call, request)):
            case "yes" | "rerun":
                return {"confirmed": True, "rerun": call.rerun or None}
            case "always":
                return {"confirmed": True, "remember": True}
            case "no":
                reason = await prompts.ask("Why not? (optional) ")
                return {"confirmed": False, "reason": reason.strip() or None}
            case "submit":
                return {"output": await prompts.ask("Result: ")}
            case "fail":
                return {"output": await prompts.ask("Error: "), "state": "error"}
    except EOFError:
        pass
    return None


def _question(call: PendingCall, request: ToolCallBlock) -> tuple[str, dict[str, str]]:
    if call.state == CallState.SUBMITTED:
        return f"How did {call.name} go?", _SUBMIT | _LATER
    if call.rerun:
        again = {"rerun": "Run it again, though that may repeat its effect."}
        return f"Run {call.name} again?", again | _DENY | _SUBMIT | _LATER
    choices = {"yes": "Run it, this once."} | _DENY
    if rules := request.suggested_rules:
        scope = ", ".join(f"{r.tool_name} ({r.rule_content or 'any input'})" for r in rules)
        choices["always"] = f"Run it, and for the rest of this session allow {scope}."
    return f"Allow {call.name}?", choices | _LATER
