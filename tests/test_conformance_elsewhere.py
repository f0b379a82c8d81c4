"""The same scenarios with local execution, and on Postgres with several workers."""

import json

import pytest

from tests.conformance.cast import Cast
from tests.conformance.runner import play
from tests.conformance.test_scenarios import FILES

every_scenario = pytest.mark.parametrize("file", FILES, ids=lambda file: file.stem)


@every_scenario
async def test_with_local_execution(file, world):
    scenario = json.loads(file.read_text())
    cast = Cast(scenario, "local")
    async with world.serve(cast.agent) as client:
        await play(scenario, client, cast, world.session)


@every_scenario
@pytest.mark.parametrize("store_url", ["postgres"], indirect=True)
async def test_on_postgres_with_two_workers(file, world):
    scenario = json.loads(file.read_text())
    cast = Cast(scenario, "activities")
    spread = {"disable_eager_activity_execution": True}
    async with (
        world.serve(cast.agent, **spread),
        world.serve(cast.agent, **spread),
        world.connect() as client,
    ):
        await play(scenario, client, cast, world.session)


@pytest.mark.parametrize(
    ("expect", "complaint"),
    [
        ({"colour": "red"}, "does not know the field 'colour'"),
        ({"steps": [{"mood": "good"}]}, "does not know the field 'mood'"),
        ({"steps": [{"final_text": "Goodbye."}]}, "step 1: final_text"),
        ({"summary_contains": ["x"]}, "summary_contains"),
    ],
)
async def test_the_runner_can_fail(world, expect, complaint):
    scenario = {
        "agent": {},
        "tools": [],
        "model": [[{"text": "Hello."}]],
        "steps": [{"user": "hi"}],
    }
    cast = Cast(scenario, "activities")
    async with world.serve(cast.agent) as client:
        with pytest.raises(AssertionError, match=complaint):
            await play(scenario | {"expect": expect}, client, cast, world.session)
