"""The scenarios, each as one test. `PERDURE_SCENARIOS=DIR` runs the files of DIR instead."""

import json
import os
from pathlib import Path

import pytest

from tests.conformance.cast import Cast
from tests.conformance.runner import play

FOLDER = Path(os.environ.get("PERDURE_SCENARIOS") or Path(__file__).with_name("scenarios"))
FILES = sorted(FOLDER.glob("*.json"))
assert FILES, f"{FOLDER} holds no scenarios"


@pytest.mark.parametrize("file", FILES, ids=lambda file: file.stem)
async def test_scenario(file, world):
    scenario = json.loads(file.read_text())
    cast = Cast(scenario, "activities")
    async with world.serve(cast.agent) as client:
        await play(scenario, client, cast, world.session)
