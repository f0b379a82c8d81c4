"""The routes of both protocols."""

from collections.abc import AsyncGenerator, Iterable
from contextlib import aclosing
from typing import Annotated, Any

from fastapi import Header, Query, Request, Response

from perdure.core.base_record import Json
from perdure.core.errors import NotFound
from perdure.gateway.access.access import Access
from perdure.gateway.chat import serving
from perdure.gateway.chat.ag_ui import input as ag_ui_input
from perdure.gateway.chat.ag_ui import output as ag_ui
from perdure.gateway.chat.ag_ui.input import AgUiRequest
from perdure.gateway.chat.ai_sdk import input as ai_sdk_input
from perdure.gateway.chat.ai_sdk import output as ai_sdk
from perdure.gateway.chat.ai_sdk.history import history
from perdure.gateway.chat.ai_sdk.input import AiSdkRequest, Continuation, UiMessage
from perdure.gateway.chat.plans import ChatInput
from perdure.gateway.chat.serving import Accepted
from perdure.gateway.http.json_response import JsonResponse
from perdure.gateway.http.routing import Caller, api_router
from perdure.gateway.http.sse import EventStream, frame
from perdure.gateway.service import service_of

router = api_router("/v1/agents/{agent}")
_DONE = b"data: [DONE]\n\n"
_CHUNKS = "Each event's data is a `UIMessageChunk`, and the last one's is `[DONE]`."
SdkVersion = Annotated[
    str | None,
    Header(
        alias="AI-SDK-Version",
        pattern=r"^[0-9]{1,4}(\.[0-9]{1,4}){0,2}$",
        description="That of the package `ai`. It is needed before 7.0.163.",
    ),
]
Rewind = Annotated[
    bool, Query(description="Let a new message replace the user's messages that its request lacks.")
]


def _streams(description: str, others: dict[int, Json] | None = None) -> dict[str, Any]:
    """A route's options, for the OpenAPI document. Each protocol has its own schema of events."""
    event = {"type": "object", "properties": {"data": {"type": "string"}}}
    stream = {"description": description, "content": {"text/event-stream": {"itemSchema": event}}}
    responses = {200: stream, **(others or {})}
    return {"response_class": EventStream, "responses": responses, "tags": ["chat"]}


@router.post("/ag-ui", **_streams("Each event's data is an AG-UI 1.0 event."))
async def run_ag_ui(
    agent: str, body: AgUiRequest, request: Request, access: Caller, rewind: Rewind = False
) -> Response:
    """An AG-UI run. With no new message and no answer, it shows the thread and follows it."""
    accepted = await _accept(request, access, agent, ag_ui_input.read(body, rewind=rewind))

    async def frames() -> AsyncGenerator[bytes]:
        if accepted is None:
            yield _frames(ag_ui.empty_run(body))
            return
        thread = await serving.thread_of(access, accepted)
        translator = ag_ui.AgUiTranslator(body, thread)
        async with aclosing(serving.follow(access, thread, translator, accepted.answered)) as run:
            async for events in run:
                if written := _frames(events):
                    yield written

    return EventStream(
        request,
        frames(),
        session=body.thread_id if accepted else None,
        on_problem=lambda problem: [frame(ag_ui.failure(problem.detail, problem.code))],
    )


@router.post("/ai-sdk", **_streams(_CHUNKS))
async def send_ai_sdk(
    agent: str,
    body: AiSdkRequest,
    request: Request,
    access: Caller,
    version: SdkVersion = None,
    rewind: Rewind = False,
) -> Response:
    """A message, an edit, a regenerate or answers, as `useChat` sends them."""
    continuation = ai_sdk_input.continuation(body)
    accepted = await _accept(request, access, agent, ai_sdk_input.read(body, rewind=rewind))
    if accepted is None or accepted.reply is None:
        raise NotFound("There is no such session.")
    return _ai_sdk_stream(request, access, accepted, continuation, version)


@router.get(
    "/ai-sdk/{session}/stream", **_streams(_CHUNKS, {204: {"description": "It has no reply."}})
)
async def resume_ai_sdk(
    agent: str, session: str, request: Request, access: Caller, version: SdkVersion = None
) -> Response:
    """The chat's last message from its start, whether its reply runs, is parked or has ended."""
    accepted = await _accept(request, access, agent, ChatInput(session=session))
    if accepted is None or accepted.reply is None:
        return Response(status_code=204)
    # An old client would add the replay to the message that it has from the history.
    snapshot = accepted.snapshot
    has_ended = accepted.reply.id == snapshot.session.reply_id and not snapshot.draft
    if has_ended and ai_sdk_input.is_old(version):
        return Response(status_code=204)
    return _ai_sdk_stream(request, access, accepted, None, version)


@router.get("/ai-sdk/{session}/messages", response_model=list[UiMessage], tags=["chat"])
async def list_ai_sdk_messages(
    agent: str, session: str, access: Caller, version: SdkVersion = None
) -> Response:
    """The chat as `useChat` takes it in `messages`. One that has not begun has none."""
    await access.agents.check(agent)
    if (snapshot := await serving.find(access, session)) is None:
        return JsonResponse([])
    thread = await serving.read_thread(access, snapshot)
    return JsonResponse(history(thread, is_old=ai_sdk_input.is_old(version)))


async def _accept(
    request: Request, access: Access, agent: str, input: ChatInput
) -> Accepted | None:
    service = service_of(request)
    # Otherwise a message would be sent, or a call approved, and its caller be told 429.
    service.quotas.check_room_for_stream(access.principal)
    return await serving.accept(access, agent, input, service.client.limits)


def _ai_sdk_stream(
    request: Request,
    access: Access,
    accepted: Accepted,
    continuation: Continuation | None,
    version: str | None,
) -> EventStream:
    session = accepted.snapshot.session.id

    async def frames() -> AsyncGenerator[bytes]:
        thread = await serving.thread_of(access, accepted)
        if continuation is None:
            answer = ai_sdk.last_answer(thread)
        else:
            is_missing = any(thread.find(id) is None for id in continuation.open_calls)
            audits = await access.calls(session) if is_missing else []
            answer = ai_sdk.rest_of(thread, continuation, audits)
        translator = ai_sdk.AiSdkTranslator(thread, answer, is_old=ai_sdk_input.is_old(version))
        async with aclosing(serving.follow(access, thread, translator, accepted.answered)) as run:
            async for chunks in run:
                if written := _frames(chunks):
                    yield written
        yield _DONE

    return EventStream(
        request,
        frames(),
        session=session,
        on_problem=lambda problem: [frame(ai_sdk.failure(problem.detail)), _DONE],
        headers={"x-vercel-ai-ui-message-stream": "v1"},
    )


def _frames(values: Iterable[Json]) -> bytes:
    return b"".join(map(frame, values))
