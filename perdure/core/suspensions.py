"""The transitions of a call that waits for a time or for a host, and needs nobody's answer."""

from datetime import UTC, datetime

from perdure.core.calls import CallRecord, Change, finish, next_version, result_start
from perdure.core.events import Custom
from perdure.core.messages import CallState, ResultState
from perdure.core.state import WaitKind


def sleep(call: CallRecord, until: float) -> Change:
    """For the sleep tool, and for a tool that has raised `Later`, which keeps its claim."""
    call = next_version(call, state=CallState.ALLOWED, announced=True, wakes_at=until)
    value = {"tool_call_id": call.id, "wakes_at": _moment(until)}
    return Change(call, [result_start(call), Custom(name="sleep", value=value)])


def is_sleep(call: CallRecord) -> bool:
    """Whether a message wakes it. A tool that polls a job would only find it unfinished."""
    return call.waits_for is WaitKind.SLEEP


def wake(call: CallRecord, at: float) -> Change:
    """Its time has come."""
    if not is_sleep(call):
        return resume(call)
    return finish(call, ResultState.SUCCESS, f"The sleep is over. It is now {_moment(at)}.")


def wake_early(call: CallRecord, at: float) -> Change:
    assert call.wakes_at is not None
    notice = (
        f"A message woke you early. It is now {_moment(at)}, and the sleep was to last until "
        f"{_moment(call.wakes_at)}."
    )
    return finish(call, ResultState.SUCCESS, notice, metadata={"woken_early": True})


def await_host(call: CallRecord, host: str) -> Change:
    event = Custom(name="awaiting_host", value={"tool_call_id": call.id, "host": host})
    return Change(next_version(call, awaits_host=host), [event])


def resume(call: CallRecord) -> Change:
    return Change(next_version(call, wakes_at=None, awaits_host=None))


def _moment(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="seconds")
