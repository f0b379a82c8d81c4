"""From the text that a model wrote to the input that rules, approvers and the tool all see."""

from typing import NamedTuple

from perdure.core.base_record import Json
from perdure.core.records.limits import Limits
from perdure.core.turns.arguments import (
    dump_json,
    is_json_object,
    parse_arguments,
    with_plain_floats,
)
from perdure.tools.base import Tool
from perdure.tools.validation.repairs import repair


class ValidInput(NamedTuple):
    value: Json
    text: str
    """The text as it came, unless something had to be repaired."""


def read_input(tool: Tool, raw: str, limits: Limits) -> ValidInput:
    """Parse and validate a call's input. If it is invalid, repair what can be without loss.

    Raises:
        InputRefused: With a message for the model.
    """
    parsed = parse_arguments(raw, limits)
    accepted = ValidInput(parsed, raw)

    def validate(value: Json) -> None:
        nonlocal accepted
        if value is not parsed:  # a list that came as text has brought its own nesting
            limits.check_json(value, "the input", "call_input_bytes")
        # The text is taken first, because an override of `validate` may change what it is given.
        text = raw if value is parsed and is_json_object(raw) else dump_json(value)
        accepted = ValidInput(
            value if tool._reads_exact_numbers else with_plain_floats(value), text
        )
        tool.validate(accepted.value)

    repair(parsed, validate, lambda value: tool._input_shape.repairs(value, limits))
    return accepted
