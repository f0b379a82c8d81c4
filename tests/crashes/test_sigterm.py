"""A worker is told to stop while a tool runs."""

import pytest

from tests.chaos.plans import use
from tests.chaos.traps import HOLD
from tests.crashes.rig import PATIENT, is_unknown
from tests.support.common import both_executions, until


@both_executions
async def test_a_tool_may_finish_within_the_grace_period(rig):
    rig.traps.set("effect", HOLD)
    await rig.begin([use("wire")], grace=120, **PATIENT)
    await rig.reached("effect")
    rig.worker.terminate()
    await until(lambda: "worker stopping" in rig.worker.log)
    await rig.add_worker()

    rig.traps.remove("effect")

    assert await rig.worker.exited() == 0
    assert (await rig.finish())["wire"].state == "success"
    assert len(rig.entries("wire")) == 1


@both_executions
async def test_the_grace_period_outlasts_the_timeouts_that_detect_a_lost_worker(rig):
    await rig.begin([use("wire", seconds=6)], grace=120)
    await until(lambda: rig.entries("wire"))
    rig.worker.terminate()
    await rig.add_worker()

    assert await rig.worker.exited() == 0
    assert (await rig.finish())["wire"].state == "success"


@both_executions
@pytest.mark.parametrize("tool", ["wire", "mail"], ids=["async", "on a thread"])
async def test_past_the_grace_period_the_outcome_is_unknown(rig, tool):
    rig.traps.set("effect", HOLD)
    await rig.begin([use(tool)], grace=0.2)
    await rig.reached("effect")

    rig.worker.terminate()

    assert await rig.worker.exited() == 0
    await rig.worker.start()
    assert is_unknown((await rig.finish())[tool])
    assert len(rig.entries(tool)) == 1


@both_executions
async def test_a_stopping_worker_begins_no_further_call(rig):
    rig.traps.set("effect first", HOLD)
    await rig.begin([use("wire", "first"), use("wire", "second")], grace=120, **PATIENT)
    await rig.reached("effect first")
    rig.worker.terminate()
    await until(lambda: "worker stopping" in rig.worker.log)
    heir = await rig.add_worker()

    rig.traps.remove("effect first")

    assert {result.state for result in (await rig.finish()).values()} == {"success"}
    assert [entry.pid for entry in rig.entries("second")] == [heir.pid]
