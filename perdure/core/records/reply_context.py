"""What users' code is told about the reply that it runs in."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from perdure.core.base_record import Json


@dataclass(frozen=True, kw_only=True)
class ReplyContext:
    """The reply in which a hook, `configure` or `deps` runs."""

    session: str = ""
    reply_id: str = ""
    agent: str = ""
    owner: str | None = None
    labels: dict[str, str] = field(default_factory=dict)
    metadata: Json = field(default_factory=dict)
    emit: Callable[[str, Any], None] = field(default=lambda name, value: None, repr=False)
    """Send subscribers a `CUSTOM` event with a name and a JSON value."""
