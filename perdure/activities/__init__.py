"""All I/O and all user code. An activity may run twice, or beside an attempt presumed dead."""

from collections.abc import Callable
from typing import Any

from perdure import contracts
from perdure.activities import act, compress, lifecycle, queue, reason, signals
from perdure.activities.runtime import Runtime
from perdure.activities.wiring import as_activity
from perdure.contracts import Activity


def activities_for(rt: Runtime) -> list[Callable[..., Any]]:
    return [
        as_activity(rt, Activity.OPEN, contracts.OpenRequest, lifecycle.open_reply),
        as_activity(rt, Activity.REASON, contracts.ReasonRequest, reason.reason),
        as_activity(rt, Activity.COMPRESS, contracts.CompressRequest, compress.compress),
        as_activity(rt, Activity.ACT, contracts.ActRequest, act.act),
        as_activity(rt, Activity.DELIVER, contracts.DeliverRequest, signals.deliver),
        as_activity(rt, Activity.REFRESH, contracts.RefreshRequest, signals.refresh),
        as_activity(rt, Activity.STOP, contracts.CloseRequest, lifecycle.stop_reply),
        as_activity(rt, Activity.CLOSE, contracts.CloseRequest, lifecycle.close_reply),
        as_activity(rt, Activity.START_QUEUED, contracts.QueueRequest, queue.start_queued),
    ]
