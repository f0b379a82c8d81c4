"""All I/O and all user code. An activity may run twice, or beside an attempt presumed dead."""

from collections.abc import Callable
from typing import Any

from perdure.activities import open_and_close, take_steps
from perdure.activities.activity_wrapper import as_activity
from perdure.activities.jobs import dispatch_batch, fire_schedule, start_queued
from perdure.activities.model import compress, reason
from perdure.activities.signals import check_related_runs, deliver_signals
from perdure.activities.tool import act
from perdure.contracts.internal import (
    Activity,
    ActRequest,
    BatchRequest,
    CloseRequest,
    CompressRequest,
    DeliverRequest,
    FindClosedRequest,
    FiringRequest,
    OpenRequest,
    QueueRequest,
    ReasonRequest,
    RefreshRequest,
    WatchRequest,
)
from perdure.core.state import LoopState
from perdure.runtime.runtime import Runtime


def activities_for(rt: Runtime) -> list[Callable[..., Any]]:
    return [
        as_activity(rt, Activity.OPEN, OpenRequest, open_and_close.open_reply),
        as_activity(rt, Activity.REASON, ReasonRequest, reason.reason),
        as_activity(rt, Activity.COMPRESS, CompressRequest, compress.compress),
        as_activity(rt, Activity.ACT, ActRequest, act.act),
        as_activity(rt, Activity.STEPS, LoopState, take_steps.take_steps),
        as_activity(rt, Activity.DELIVER, DeliverRequest, deliver_signals.deliver),
        as_activity(rt, Activity.REFRESH, RefreshRequest, deliver_signals.refresh),
        as_activity(rt, Activity.STOP, CloseRequest, open_and_close.stop_reply),
        as_activity(rt, Activity.CLOSE, CloseRequest, open_and_close.close_reply),
        as_activity(rt, Activity.START_QUEUED, QueueRequest, start_queued.take_queue_over),
        as_activity(rt, Activity.CHECK_PARENT, WatchRequest, check_related_runs.check_parent),
        as_activity(rt, Activity.FIND_CLOSED, FindClosedRequest, check_related_runs.find_closed),
        as_activity(rt, Activity.FIRE, FiringRequest, fire_schedule.fire),
        as_activity(rt, Activity.DISPATCH, BatchRequest, dispatch_batch.dispatch),
    ]
