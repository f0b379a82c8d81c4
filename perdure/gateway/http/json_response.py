"""JSON as the gateway writes it."""

import json
from typing import Any

from fastapi.responses import JSONResponse
from pydantic import BaseModel


def to_json(value: Any) -> str:
    """One line of ASCII. A model's text may hold a lone surrogate, which UTF-8 cannot carry."""
    data = value.model_dump() if isinstance(value, BaseModel) else value
    try:
        return json.dumps(data, separators=(",", ":"), allow_nan=False)
    except ValueError:  # JSON has no NaN or Infinity, and a browser would refuse the whole text
        return to_json(json.loads(json.dumps(data), parse_constant=lambda name: None))


class JsonResponse(JSONResponse):
    def render(self, content: Any) -> bytes:
        return to_json(content).encode()
