"""The tool with which a model looks after its background tasks."""

from perdure.core.tasks import TASK_TOOL
from perdure.tools.base import StepKind, Tool, exactly

USUAL_WAIT = 600


class TaskTool(Tool):
    _step_kind = StepKind.TASK

    def __init__(self) -> None:
        seconds = f"The longest that wait lasts. By default {USUAL_WAIT}."
        properties = {
            "id": {"type": "string", "description": "The task's id."},
            "action": {"type": "string", "enum": ["look", "wait", "stop"]},
            "seconds": {"type": "number", "minimum": 0, "maximum": 86_400, "description": seconds},
        }
        super().__init__(
            TASK_TOOL,
            "Look at a background task's output so far, wait for it to end, or stop it. A task's "
            "result comes as a message by itself. You cannot finish while a task is open, so stop "
            "any that would never end, such as a server.",
            exactly(properties, "id", "action"),
            read_only=True,
            concurrency_safe=False,  # the calls after it are meant for after it
        )
