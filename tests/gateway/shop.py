"""An agent that does as its latest message says: `refund 500`, `note`, `locate`, or just talk."""

from perdure import Agent, OutcomeUnknown, PermissionDecision, Tool, tool
from perdure.testing import ScriptedModel, call

_CENTS = {"type": "object", "properties": {"cents": {"type": "integer"}}, "required": ["cents"]}


class Refund(Tool):
    """Up to 1,000 cents need an approver, more a manager, and past 100,000 nobody may."""

    def __init__(self):
        super().__init__("refund", "Pay back.", _CENTS)
        self.paid = []

    async def check_permissions(self, input, context):
        if input["cents"] > 100_000:
            return PermissionDecision("deny", "That is too much.")
        return PermissionDecision("ask", answered_by="manager" if input["cents"] > 1000 else None)

    async def run(self, ctx, input):
        self.paid.append(input["cents"])
        return "paid"


def follow_orders(request):
    last = request.messages[-1]
    name, _, cents = last.text.partition(" ")
    if last.role != "user" or name not in ("refund", "note", "locate", "doubt", "clerk"):
        return "Done."
    inputs = {"refund": {"cents": int(cents or 0)}, "clerk": {"task": "refund 5"}}
    return call(name, inputs.get(name, {}))


def shop(refund=None):
    @tool(answered_by="owner")
    async def note(text: str = "") -> str:
        """Take a note."""
        return "noted"

    @tool(answered_by="owner", permission="allow", on_unknown="ask")
    async def doubt() -> str:
        """Lose track."""
        raise OutcomeUnknown("the line went dead")

    refund = refund or Refund()
    locate = Tool(
        "locate",
        "Ask the browser.",
        {"type": "object"},
        external=True,
        answered_by="owner",
        permission="allow",
    )
    clerk = Agent("clerk", model=ScriptedModel(follow_orders), tools=[refund])
    tools = [refund, note, doubt, locate, clerk.as_tool(permission="allow")]
    return Agent("shop", model=ScriptedModel(follow_orders), tools=tools, execution="local")


async def say(http, session, text, **more):
    """Send a message, and return the reply's state once it has parked or ended."""
    body = {"agent": "shop", "input": text} | more
    started = await http.post(f"/v1/sessions/{session}/messages", json=body)
    assert started.status_code == 202, started.text
    return await settled(http, started.headers["location"])


async def settled(http, path):
    state = await http.get(path, params={"wait": 60})
    assert state.status_code == 200, state.text
    return state.json()


def outcome(response):
    """The status, with the code of a problem."""
    if response.is_success:
        return response.status_code
    assert response.headers["content-type"] == "application/problem+json"
    assert response.json()["status"] == response.status_code
    return response.status_code, response.json()["code"]
