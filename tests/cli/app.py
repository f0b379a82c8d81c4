"""The APP of these tests. Its model obeys each message: `TOOL {INPUT}` calls that tool."""

import asyncio
import os
from pathlib import Path

from perdure import (
    Agent,
    ModelError,
    OutcomeUnknown,
    ToolResultBlock,
    ask_user_tool,
    sleep_tool,
    tool,
)
from perdure.testing import ScriptedModel, call


@tool
def pay(to: str) -> str:
    """Pay someone."""
    print("the tool prints this")
    with Path("ledger").open("a", errors="backslashreplace") as ledger:
        ledger.write(f"{to}\n")
    return f"paid {to}"


@tool(confirm_timeout=1)
def offer() -> str:
    """Take an offer that expires."""
    return "taken"


@tool(external=True)
def measure(what: str) -> str:
    """Have someone measure something."""


@tool(on_unknown="ask", permission="allow")
def wire() -> str:
    """Send money, and lose track of it the first time."""
    if not Path("wired").exists():
        Path("wired").touch()
        raise OutcomeUnknown("the line dropped")
    return "wired"


@tool(permission="allow")
def send(to: str) -> str:
    """Send money through a bank that pays, and the first time does not answer."""
    is_first = not Path("ledger").exists()
    with Path("ledger").open("a") as ledger:
        ledger.write(f"{to}\n")
    if is_first:
        raise TimeoutError("the bank is slow")
    return f"sent to {to}"


@tool(permission="allow")
async def hold() -> str:
    """Run until there is a file called `release`."""
    Path("holding").touch()
    while not Path("release").exists():
        await asyncio.sleep(0.02)
    return "released"


@tool(read_only=True)
def whoami() -> str:
    """Name the process that serves the agent."""
    return f"process {os.getpid()}"


@tool(read_only=True)
def leak() -> str:
    """Fail with a credential in the message."""
    raise RuntimeError(f"bad key {os.environ['OPENAI_API_KEY']}")


TOOLS = [pay, offer, measure, wire, send, hold, whoami, leak, ask_user_tool(), sleep_tool()]


def obey(request):
    last = request.messages[-1].content[-1]
    if isinstance(last, ToolResultBlock):
        return f"Outcome {last.state}: {last.text}"
    verb, _, rest = last.text.partition(" ")
    if verb in [tool.name for tool in TOOLS]:
        return ["On it.", *(call(verb, input) for input in rest.split(" & "))]
    if verb == "fail":
        return ModelError("the model is down")
    if verb == "stumble" and not Path("stumbled").exists():
        Path("stumbled").touch()
        return ["A false start", ModelError("the stream broke", retryable=True)]
    if verb == "recite":
        return Path(rest).read_text(errors="surrogatepass")
    return f"Heard {last.text} on turn {request.turn + 1}."


model = ScriptedModel(obey, delay=float(os.environ.get("WORD_DELAY", 0)))
clerk = Agent("clerk", model=model, tools=TOOLS, retry_delay=0.01)
