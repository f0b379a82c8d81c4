"""Extras that go back only to where they came from."""

from typing import Any

from perdure.core.base_record import Json


class Provenance:
    """An adapter, a model and a server. Any other would reject this one's private fields."""

    def __init__(self, adapter: str, model: str, host: str) -> None:
        self._adapter = adapter
        self._name = f"{model}@{host}"

    def pack(self, **fields: Any) -> Json:
        """The `extras` of a block that needs `fields` back."""
        return {self._adapter: {"origin": self._name, **fields}}

    def unpack(self, extras: Json | None) -> Json:
        """The fields that this origin packed into `extras`, if any."""
        fields = extras.get(self._adapter) if extras else None
        return fields if isinstance(fields, dict) and fields.get("origin") == self._name else {}
