"""Waiting before the model is tried again."""

import asyncio

import pytest

from perdure import ModelError
from tests.support.common import agent, until


@pytest.mark.parametrize(("retry_after", "least"), [(None, 40), (100, 100)])
async def test_replies_that_fail_together_do_not_retry_together(world, retry_after, least):
    limited = ModelError("429", retryable=True, retry_after=retry_after)
    async with world.serve(agent(limited, retry_delay=40)) as client:

        async def delay_of_a_reply():
            run = client.temporal.get_workflow_handle((await client.start("helper", "go")).session)

            async def timers():
                events = (await run.fetch_history()).events
                return [e for e in events if e.HasField("timer_started_event_attributes")]

            [timer] = await until(timers)
            await run.terminate()
            return timer.timer_started_event_attributes.start_to_fire_timeout.ToNanoseconds() / 1e9

        delays = await asyncio.gather(*(delay_of_a_reply() for _ in range(6)))

    assert len(set(delays)) == 6
    assert all(least <= delay <= least * 1.5 for delay in delays)
