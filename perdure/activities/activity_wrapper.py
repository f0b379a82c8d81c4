"""What every attempt at an activity shares: heartbeats, shutdown, and which errors are retried."""

import asyncio
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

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
from perdure.core.errors import ModelError, PerdureError, ServerUnavailable, StoreUnavailable
from perdure.core.state import Failure
from perdure.core.text import clip
from perdure.observability.log import log
from perdure.observability.redaction import describe, redact, traceback_of
from perdure.runtime.rate_limiter import NoRoomToWait
from perdure.runtime.runtime import HandedBack, Runtime
from perdure.runtime.step_ownership import WorkerStopping
from perdure.store.documents import Interrupted, ReplyEnded, Superseded

R = TypeVar("R", bound=Record)
_MESSAGE_BYTES = 700
# Past the workflow's threshold for local retries, so that the retry goes through the server.
_HAND_OVER = timedelta(milliseconds=600)
_WAIT_ELSEWHERE = timedelta(seconds=4)
_HAND_BACK = timedelta(milliseconds=20)


def as_activity(
    rt: Runtime,
    name: Activity,
    request_type: type[R],
    work: Callable[[Runtime, R], Coroutine[Any, Any, Any]],
) -> Callable[..., Any]:
    @activity.defn(name=name.value)
    async def run(payload: Any) -> Any:
        info = activity.info()
        ids: Json = {key: payload[key] for key in ("reply_id", "call_id") if key in payload}
        # Each activity is a task of its own, so this context needs no undoing.
        structlog.contextvars.bind_contextvars(session=info.workflow_id, **ids)
        try:
            with within_grace(name, rt.grace) if info.is_local else heartbeats(rt):
                result = await work(rt, request_type.model_validate(payload))
            return result.compact() if isinstance(result, Record) else result
        except asyncio.CancelledError:
            if (details := activity.cancellation_details()) and details.cancel_requested:
                raise
            failure = _failure("The worker gave this attempt up.", "Abandoned", retry=True)
        except Exception as error:
            failure = _translate(error)
        # Raised out here, so that no traceback or cause goes into the history.
        raise failure

    return run


def _translate(error: Exception) -> ApplicationError:
    kind = type(error).__name__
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
        log().error(redact(str(error)))
        return _failure(str(error), kind)
    log().error("reply failed", error=describe(error), traceback=traceback_of(error))
    return _failure(describe(error), kind)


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


@contextmanager
def within_grace(name: Activity, grace: float) -> Iterator[None]:
    """Once the worker stops, begin no model or tool call, and give a running one `grace`."""
    if name not in WORK:
        yield
        return
    if activity.is_worker_shutdown():
        raise WorkerStopping
    running = asyncio.current_task()
    assert running is not None

    async def cancel_when_over() -> None:
        await activity.wait_for_worker_shutdown()
        await asyncio.sleep(grace)
        running.cancel()

    watcher = asyncio.create_task(cancel_when_over())
    try:
        yield
    finally:
        watcher.cancel()


@contextmanager
def heartbeats(rt: Runtime) -> Iterator[None]:
    """The backstop, for a worker that no peer has found lost, and for a run that is terminated."""
    # The timeout was set by whichever worker opened the reply, so it need not suit this one.
    timeout = activity.info().heartbeat_timeout or timedelta.max
    interval = min(rt.lease_seconds, timeout.total_seconds() / LEASES_PER_HEARTBEAT_TIMEOUT)

    async def beat() -> None:
        while True:
            await asyncio.sleep(interval)
            activity.heartbeat()

    beating = asyncio.create_task(beat())
    try:
        yield
    finally:
        beating.cancel()
