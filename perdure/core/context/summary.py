"""What a compression asks for by default, and how the answer becomes the summary."""

import json
from collections import defaultdict
from collections.abc import Collection, Sequence
from contextlib import suppress

from pydantic import BaseModel, Field

from perdure.core.base_record import Json
from perdure.core.errors import InputRefused
from perdure.core.messages import Block, ToolCallBlock, text_of
from perdure.core.records.limits import Limits
from perdure.core.turns.arguments import parse_arguments


class Summary(BaseModel):
    """All that is needed to carry on without the earlier conversation."""

    task_overview: str = Field(description="What the user wants, and what counts as done.")
    current_state: str = Field(description="What has been done, including every side effect.")
    important_discoveries: str = Field(description="Facts, decisions, and what did not work.")
    next_steps: str = Field(description="What is left to do, in order.")
    context_to_preserve: str = Field(description="Preferences, promises, names and identifiers.")


COMPRESSION_PROMPT = (
    "The conversation above is about to leave your context. Call the summary tool with all that "
    "you will need in order to carry on. Keep names, numbers and identifiers exact."
)

SUMMARY_TEMPLATE = """\
This is your summary of the conversation so far.

Task: {task_overview}
State: {current_state}
Discoveries: {important_discoveries}
Next steps: {next_steps}
To remember: {context_to_preserve}"""


def render_summary(
    answer: Sequence[Block], template: str, asked_for: Collection[str], limits: Limits
) -> str:
    """Whatever the model gave, in the template as far as it fits. Empty if it gave nothing."""
    prose = text_of(answer).strip()
    inputs = [block.input for block in answer if isinstance(block, ToolCallBlock)]
    for raw in inputs or [prose]:
        with suppress(InputRefused):
            if any((fields := parse_arguments(raw, limits)).values()):
                return _filled(template, fields, asked_for)
            return prose if inputs else ""
    return "\n".join([prose, *inputs]).strip()  # prose, or JSON that is cut off


def _filled(template: str, fields: Json, asked_for: Collection[str]) -> str:
    unasked = [
        f"{name}: {value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)}"
        for name, value in fields.items()
        if name not in asked_for
    ]
    given = {name: value for name, value in fields.items() if value is not None}
    try:
        return "\n".join([template.format_map(defaultdict(str, given)), *unasked])
    except (ValueError, TypeError, LookupError, AttributeError):  # a slot expects another type
        return json.dumps(fields, ensure_ascii=False)
