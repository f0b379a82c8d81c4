"""The pieces in which models and tools stream their output."""

from dataclasses import dataclass
from typing import Literal

from perdure.core.base_record import Json
from perdure.core.messages import Output, ResultState, Usage

# Chunks of one kind with equal keys are deltas of one block. With no key, neighbours are.
Key = str | int | None


@dataclass(frozen=True, slots=True)
class TextChunk:
    """Part of a model's text."""

    text: str
    key: Key = None
    extras: Json | None = None
    """Replaces the block's `extras`."""


@dataclass(frozen=True, slots=True)
class ThinkingChunk:
    """Part of a model's reasoning."""

    text: str
    key: Key = None
    extras: Json | None = None


@dataclass(frozen=True, slots=True)
class CallChunk:
    """Part of a tool call. The first chunk gives its name and id. With no key it is all of it."""

    name: str = ""
    input: str = ""
    id: str = ""
    key: Key = None
    extras: Json | None = None


@dataclass(frozen=True, slots=True)
class StopChunk:
    """The turn was cut short, so none of its calls may run."""

    reason: Literal["length", "refusal"]


# A later `Usage` replaces an earlier one.
ModelChunk = TextChunk | ThinkingChunk | CallChunk | StopChunk | Usage


@dataclass(frozen=True, slots=True)
class ToolChunk:
    """Part of a tool's result. It may also set the result's state and add to its metadata."""

    output: Output = ""
    state: ResultState | Literal["success", "error", "denied", "interrupted"] | None = None
    metadata: Json | None = None
    private: bool = False
    """Whether its text is the cause of a failure, which the gateway keeps from the role `user`."""
