"""What every attempt at an activity shares: heartbeats, shutdown, and which errors are retried."""

import asyncio
from collections.abc import Callable
from contextlib import nullcontext
from datetime import timedelta
from typing import Any, get_type_hints

import structlog
from temporalio import activity
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory

from perdure.contracts.internal import (
    HANDED_BACK,
    INTERRUPTED,
    LEASES_PER_HEARTBEAT_TIMEOUT,
    MODEL_FAILURE,
    WORK,
    Activity,
)
from perdure.core.base_record import Json, Record
from perdure.core.errors import (
    ModelError,
    PerdureError,
    ServerUnavailable,
    StoreError,
    StoreUnavailable,
)
from perdure.core.state import Failure
from perdure.core.text import clip
from perdure.observability.log import log, loggable
from perdure.observability.redaction import describe, redact, traceback_of
from perdure.runtime.rate_limiter import NoRoomToWait
from perdure.runtime.runtime import HandedBack, Runtime
from perdure.runtime.step import Step, WorkerStopping
from perdure.store.documents import (
    FailedAhead,
    Interrupted,
    Lost,
    ReplyEnded,
    StepFailure,
    Superseded,
)

_MESSAGE_BYTES = 700
# Past the workflow's threshold for local retries, so that the retry goes through the server.
_HAND_OVER = timedelta(milliseconds=600)
_WAIT_ELSEWHERE = timedelta(seconds=4)
_HAND_BACK = timedelta(milliseconds=20)


def as_activity(rt: Runtime, name: Activity, work: Callable[..., Any]) -> Callable[..., Any]:
    """`work` takes the runtime and a request, as whose annotated type the payload is read."""
    _, request_type, _ = get_type_hints(work).values()

    @activity.defn(name=name.value)
    async def run(payload: Any) -> Any:
        info = activity.info()
        ids: Json = {key: payload[key] for key in ("reply_id", "call_id") if key in payload}
        # Each activity is a task of its own, so this context needs no undoing.
        structlog.contextvars.bind_contextvars(session=info.workflow_id, **ids)
        attendant = None
        try:
            if not info.is_local:
                attendant = asyncio.create_task(_send_heartbeats(rt.lease_seconds))
            elif name in WORK:  # once the worker stops, no model or tool call begins
                if activity.is_worker_shutdown():
                    raise WorkerStopping
                attendant = asyncio.create_task(cancel_after_grace(asyncio.current_task(), rt))
            run_id = str(info.workflow_run_id)
            with rt.load.in_local_activity(run_id) if info.is_local else nullcontext():
                result = await _guarded(rt, work, request_type.model_validate(payload))
            return result.compact() if isinstance(result, Record) else result
        except asyncio.CancelledError:
            if (details := activity.cancellation_details()) and details.cancel_requested:
                raise
            failure = _failure("The worker gave this attempt up.", "Abandoned", retry=True)
        except Exception as error:
            failure = _translate(error)
        finally:
            if attendant:
                attendant.cancel()
        # Raised out here, so that no traceback or cause goes into the history.
        raise failure

    return run


async def _guarded(rt: Runtime, work: Callable[..., Any], request: Record) -> Any:
    await rt.guard.until_work_may_begin()
    try:
        return await work(rt, request)
    except Lost as error:
        await rt.guard.see_to_loss(error.is_behind)
        raise StoreError(str(error)) from None
    finally:
        rt.guard.note_work()


def _translate(error: Exception) -> ApplicationError:
    kind = type(error).__name__
    if isinstance(error, FailedAhead):
        return _failure(error.failure.message, error.failure.type, *error.failure.details)
    if isinstance(error, Superseded):
        return _failure("Another attempt took this step over.", kind, retry=True)
    if isinstance(error, WorkerStopping):
        return _failure("The worker is stopping.", kind, retry=True, delay=_HAND_OVER)
    if isinstance(error, NoRoomToWait):
        return _failure("It waits for a rate limit.", kind, retry=True, delay=_WAIT_ELSEWHERE)
    if isinstance(error, HandedBack):
        # A local activity would be retried here, so its workflow runs it again as a remote one.
        info = activity.info()
        delay = _HAND_BACK * info.attempt
        return _failure(str(error), HANDED_BACK, retry=not info.is_local, delay=delay)
    if isinstance(error, Interrupted):
        return _failure("The reply was interrupted.", INTERRUPTED)
    if isinstance(error, ReplyEnded):
        return _failure("The reply has already ended.", kind)
    if isinstance(error, ModelError):
        facts = report_model_failure(error)
        return _failure(facts.message, MODEL_FAILURE, facts.but(message="").compact())
    if isinstance(error, StoreUnavailable | ServerUnavailable):
        log().warning(str(error))
        return _failure(str(error), kind, retry=True)
    if isinstance(error, PerdureError):
        text = redact(str(error))
        log().error(text if isinstance(error, StoreError) else loggable(text))
        return _failure(str(error), kind)
    log().error("reply failed", error=describe(error), traceback=traceback_of(error))
    return _failure(describe(error), kind)


def failure_to_keep(step: Step, error: Exception, attempt: int = 1) -> StepFailure | None:
    """What a step that ran ahead must store of its error, unless Temporal would retry it anyway."""
    if not (step.is_ahead and (failure := _translate(error)).non_retryable):
        return None
    return StepFailure(
        step=step.id.name,
        attempt=attempt,
        type=failure.type,
        message=failure.message,
        details=failure.details,
    )


def report_model_failure(error: ModelError) -> Failure:
    log().warning("model call failed", error=redact(str(error)), retryable=error.retryable)
    return Failure(
        message=clip(redact(str(error)), _MESSAGE_BYTES),
        retryable=error.retryable,
        retry_after=error.retry_after,
        overflow=error.overflow,
        fallback_may_compress=True,
    )


def _failure(
    message: str, kind: str, *details: Any, retry: bool = False, delay: timedelta | None = None
) -> ApplicationError:
    return ApplicationError(
        clip(redact(message), _MESSAGE_BYTES),
        *details,
        type=kind,
        non_retryable=not retry,
        next_retry_delay=delay,
        category=ApplicationErrorCategory.BENIGN,  # already logged, with its ids
    )


async def cancel_after_grace(running: Any, rt: Runtime) -> None:
    await activity.wait_for_worker_shutdown()
    await asyncio.sleep(rt.grace)
    running.cancel()


async def _send_heartbeats(lease_seconds: float) -> None:
    """The backstop, for a worker that no peer has found lost, and for a run that is terminated."""
    # The timeout was set by whichever worker opened the reply, so it need not suit this one.
    timeout = activity.info().heartbeat_timeout or timedelta.max
    interval = min(lease_seconds, timeout.total_seconds() / LEASES_PER_HEARTBEAT_TIMEOUT)
    while True:
        await asyncio.sleep(interval)
        activity.heartbeat()
