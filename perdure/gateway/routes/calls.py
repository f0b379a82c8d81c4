"""Answering a call that waits."""

from fastapi import Response

from perdure.client.reply import Receipt
from perdure.gateway.json_response import JsonResponse
from perdure.gateway.routes.bodies import Answered, Confirm, Deny, Submit
from perdure.gateway.routing import Caller, api_router

router = api_router("/v1/sessions/{session}/calls/{call_id}")
router.responses[202] = {"model": Answered, "description": "The answer waits for a worker."}


@router.post("/confirm", response_model=Answered)
async def confirm(
    caller: Caller, session: str, call_id: str, body: Confirm | None = None
) -> Response:
    """Approve a call. If an edited input is refused, the call goes on waiting."""
    return _answered(await caller.confirm(session, call_id, **(body or Confirm()).keywords()))


@router.post("/deny", response_model=Answered)
async def deny(caller: Caller, session: str, call_id: str, body: Deny | None = None) -> Response:
    """Deny a call. The model is told the reason."""
    return _answered(await caller.deny(session, call_id, **(body or Deny()).keywords()))


@router.post("/submit", response_model=Answered)
async def submit(caller: Caller, session: str, call_id: str, body: Submit) -> Response:
    """Give the result of an external call, or of one whose outcome is unknown."""
    return _answered(await caller.submit(session, call_id, **body.keywords()))


def _answered(receipt: Receipt) -> Response:
    return JsonResponse(Answered(status=receipt), 200 if receipt == "accepted" else 202)
