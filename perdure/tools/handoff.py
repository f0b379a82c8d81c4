"""The tool with which one agent hands a reply to another."""

from perdure.tools.base import StepKind, Tool

PREFIX = "transfer_to_"


class HandoffTool(Tool):
    _step_kind = StepKind.HANDOFF

    def __init__(self, target: str) -> None:
        super().__init__(
            PREFIX + target,
            f"Hand the conversation over to the agent {target}, who sees all of it and takes your "
            "place.",
            {"type": "object", "properties": {}},
            read_only=True,
            concurrency_safe=False,
        )
        self.target = target
