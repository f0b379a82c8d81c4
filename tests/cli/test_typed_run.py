"""`perdure run` with an `output_type` that is not a model."""

from pathlib import Path

import pytest

LONG = "0.12345678901234567890123456789"
APP = """
from dataclasses import dataclass
from decimal import Decimal
from perdure import Agent
from perdure.testing import ScriptedModel

@dataclass
class Line:
    total: Decimal

agent = Agent("a", model=ScriptedModel({answer!r}), output_type=list[Line])
"""


@pytest.mark.parametrize(
    ("answer", "output"), [(f'[{{"total": {LONG}}}]', [{"total": LONG}]), ("[]", [])]
)
async def test_the_output_is_printed_exactly(perdure, answer, output):
    Path("typed.py").write_text(APP.format(answer=answer))
    assert (await perdure("run", "typed.py", "Sum", "--json")).json["output"] == output
