"""What a compression asks for, by default."""

from pydantic import BaseModel, Field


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
