"""The Temporal Schedule behind each of Perdure's. It has the same id, and holds only the timing."""

from collections.abc import Collection
from datetime import UTC, datetime, timedelta

from temporalio.client import (
    Schedule,
    ScheduleActionStartWorkflow,
    ScheduleAlreadyRunningError,
    ScheduleBackfill,
    ScheduleCalendarSpec,
    ScheduleDescription,
    ScheduleIntervalSpec,
    ScheduleOverlapPolicy,
    SchedulePolicy,
    ScheduleRange,
    ScheduleSpec,
    ScheduleUpdate,
    ScheduleUpdateInput,
)

from perdure import timing
from perdure.contracts.internal import FIRING_WORKFLOW, TASK_TIMEOUTS, FiringRequest
from perdure.core.errors import InputRefused
from perdure.core.markdown_escaping import excerpt, label
from perdure.core.schedules import ScheduleInfo, Timing
from perdure.temporal_api import RPC_TIMEOUT, TemporalApi

# Firings may overlap, since each is over in a moment. Otherwise those that fell due while no worker
# was up would be skipped.
_OVERLAP = ScheduleOverlapPolicy.ALLOW_ALL
_SECOND = timedelta(seconds=1)


async def find(api: TemporalApi, id: str) -> ScheduleDescription | None:
    """Raises `InputRefused` if the id is that of somebody else's schedule."""
    handle = api.temporal.get_schedule_handle(id)
    with api.reaching(), api.unless_missing():
        found = await api.send(lambda: handle.describe(rpc_timeout=RPC_TIMEOUT))
        if getattr(found.schedule.action, "id", None) != _workflow_id(api, id):
            raise InputRefused(
                f"Temporal has a schedule {id!r} that is not this store's. Use another id, or "
                "remove it with `temporal schedule delete`.",
                code="id_taken",
            )
        return found
    return None


async def put(api: TemporalApi, info: ScheduleInfo) -> None:
    """Create or update it. One that has been paused in Temporal stays so."""
    schedule, handle = _schedule(api, info), api.temporal.get_schedule_handle(info.id)

    def update(current: ScheduleUpdateInput) -> ScheduleUpdate:
        schedule.state = current.description.schedule.state
        return ScheduleUpdate(schedule)

    with api.reaching("The schedule may not have its timing yet. Repeat this."):
        try:
            await api.send(
                lambda: api.temporal.create_schedule(info.id, schedule, rpc_timeout=RPC_TIMEOUT)
            )
        except ScheduleAlreadyRunningError:
            await api.send(lambda: handle.update(update, rpc_timeout=RPC_TIMEOUT))
        # Its one moment may have passed before Temporal knew of it. To fire twice does no harm.
        if info.at and info.at != info.last_at and info.at <= datetime.now(UTC):
            missed = ScheduleBackfill(info.at - _SECOND, info.at, _OVERLAP)
            await api.send(lambda: handle.backfill(missed, rpc_timeout=RPC_TIMEOUT))


async def remove(api: TemporalApi, id: str) -> bool:
    if not await find(api, id):
        return False
    with api.reaching("The schedule may still be there. Repeat this."), api.unless_missing():
        await api.send(lambda: api.temporal.get_schedule_handle(id).delete(rpc_timeout=RPC_TIMEOUT))
    return True


async def with_next_firing(api: TemporalApi, info: ScheduleInfo) -> ScheduleInfo:
    try:
        found = await find(api, info.id)
    except InputRefused:  # Temporal has dropped ours, and the id has been taken since
        found = None
    if found is None or found.schedule.state.paused:
        return info.but(is_paused=found is not None)
    return info.but(next_at=next(iter(found.info.next_action_times), None))


def _workflow_id(api: TemporalApi, id: str) -> str:
    return f"perdure-firing-{id}-{api.store.id[:8]}"


def _schedule(api: TemporalApi, info: ScheduleInfo) -> Schedule:
    action = ScheduleActionStartWorkflow(
        FIRING_WORKFLOW,
        FiringRequest(schedule=info.id, store=api.store.id).compact(),
        id=_workflow_id(api, info.id),
        task_queue=api.task_queue,
        task_timeout=TASK_TIMEOUTS[False],
        static_summary=f"{label(info.agent)}: {excerpt(info.asked)}",
    )
    policy = SchedulePolicy(overlap=_OVERLAP)
    if period := timing.period(info):
        # After days with the server down, a nightly job should run once, and not once for each.
        policy.catchup_window = max(period, timedelta(minutes=1))
    return Schedule(action, _spec(info), policy)


def _spec(when: Timing) -> ScheduleSpec:
    if when.every:
        return ScheduleSpec(intervals=[ScheduleIntervalSpec(timedelta(seconds=when.every))])
    if at := when.at:
        parts = (at.second, at.minute, at.hour, at.day, at.month, at.year)
        second, minute, hour, day, month, year = ([ScheduleRange(part)] for part in parts)
        once = ScheduleCalendarSpec(second, minute, hour, day, month, year)
        return ScheduleSpec(calendars=[once])
    calendars = [
        ScheduleCalendarSpec(
            minute=_ranges(one.minutes),
            hour=_ranges(one.hours),
            day_of_month=_ranges(one.days),
            month=_ranges(one.months),
            day_of_week=_ranges(one.weekdays),
            comment=when.cron,
        )
        for one in timing.calendars(when.cron or "")
    ]
    return ScheduleSpec(calendars=calendars, time_zone_name=when.timezone)


def _ranges(values: Collection[int]) -> list[ScheduleRange]:
    """Runs of neighbours are joined, which is how the web UI knows "every day" when it sees it."""
    starts = sorted(value for value in values if value - 1 not in values)
    ends = sorted(value for value in values if value + 1 not in values)
    return list(map(ScheduleRange, starts, ends))
