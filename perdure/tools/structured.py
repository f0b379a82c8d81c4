"""Asking a model for a value of a given shape, in the one way that all providers share."""

from typing import Any

from pydantic import BaseModel, ValidationError
from pydantic.errors import PydanticUserError

from perdure.core.arguments import parse_arguments
from perdure.core.errors import ConfigurationError, InputRefused
from perdure.core.limits import Limits
from perdure.core.record import Json, explain
from perdure.tools.base import Tool
from perdure.tools.function import schema_of


class StructuredTool(Tool):
    """A tool that is never run: its input is the value."""

    def __init__(self, name: str, description: str, shape: type[BaseModel] | Json) -> None:
        self._model = shape if isinstance(shape, type) else None
        try:
            schema = shape if isinstance(shape, dict) else schema_of(shape)
        except (AttributeError, PydanticUserError):
            raise ConfigurationError(
                f"{shape!r} has no JSON Schema. Give a pydantic model with JSON fields."
            ) from None
        super().__init__(name, description, schema)

    def read_text(self, text: str, limits: Limits) -> Any:
        """The value, as JSON data, that a model wrote out in place of calling this tool.

        Raises:
            InputRefused: With a message for the model.
        """
        self.validate(value := parse_arguments(text or "null", limits))
        return value

    def validate(self, input: Json) -> None:
        super().validate(input)
        if self._model:
            try:
                self._model.model_validate(input)
            except ValidationError as error:
                raise InputRefused(explain(error)) from None
