"""What `doctor` reports."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Finding:
    check: str
    status: Literal["ok", "note", "problem"]
    detail: str
    """Unless all is well, the detail ends with a remedy."""
