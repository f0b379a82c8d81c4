"""Reading an object from an export, so that a fault has a position and no field is lost."""

from collections.abc import Iterable, Mapping
from typing import Any

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from perdure.core.base_record import Json
from perdure.core.errors import InputRefused
from perdure.core.inputs import sign_of_tool_use
from perdure.core.records.limits import Limits
from perdure.core.text import clip
from perdure.core.turns.arguments import dump_json

CHECK_FORMAT = "Check that format= is this history's: perdure, openai or anthropic."
# Other programs keep content under these. As metadata, the model would never see it.
_CONTENT_KEYS = ("parts", "images", "audio", "attachments", "experimental_attachments", "files")


def refusal(path: str, fault: str) -> InputRefused:
    return InputRefused(f"{path} {fault}", code="invalid_history")


class Fields:
    """A message or a part of one. Reading a field takes it, and `unread` gives all the others."""

    def __init__(self, value: object, path: str, limits: Limits) -> None:
        if isinstance(value, BaseModel):  # a `Msg`, or an object of a provider's SDK
            value = value.model_dump(exclude_none=True, warnings=False)
        if not isinstance(value, Mapping):
            raise refusal(path, f"is of type {type(value).__name__}. Give a dict.")
        self.path = path
        self.left = dict(value)
        self._limits = limits
        self._inner: list[Fields] = []

    def __contains__(self, key: str) -> bool:
        return key in self.left

    def peek(self, key: str) -> Any:
        return self.left.get(key)

    def take(self, key: str) -> Any:
        return self.left.pop(key, None)

    def text(self, key: str) -> str:
        if not isinstance(value := self.take(key), str):
            raise self._wrong(key, value, "a string")
        return value

    def text_if_any(self, key: str) -> str:
        """A field's text, or an empty string. A value of another type is left unread."""
        return self.text(key) if isinstance(self.peek(key), str) else ""

    def as_json(self, key: str) -> str:
        """A string as it is, and any other value as JSON."""
        if isinstance(value := self.take(key), str):
            return value
        self._limits.check_json(value, f"{self.path}.{key}")
        return dump_json(value)

    def object(self, key: str) -> "Fields":
        if (value := self.take(key)) is None:
            raise self._wrong(key, value, "a dict")
        return self._open(value, f"{self.path}.{key}")

    def objects(self, key: str) -> list["Fields"]:
        return self._open_all(key, self.take(key))

    def parts(self, key: str) -> list["Fields"]:
        """Content, which is null, a string, or a list of strings and typed parts."""
        value = self.take(key)
        if isinstance(value, str):
            value = [value] if value else []
        if isinstance(value, list | tuple):
            value = [{"type": "text", "text": v} if isinstance(v, str) else v for v in value]
        return self._open_all(key, value)

    @property
    def is_system_message(self) -> bool:
        role = self.peek("role")
        return isinstance(role, str) and _spelled_plainly(role) in ("system", "developer")

    def whole(self) -> Json:
        """All of the object as plain JSON, under its path."""
        return {self.path: {key: self._plain(key, value) for key, value in self.left.items()}}

    def role(self, *known: str) -> str:
        role = _spelled_plainly(self.text("role"))
        if role not in known:
            roles = ", ".join(known)
            raise self.refuse(f"has the role {clip(role, 80)!r}. Use {roles}. {CHECK_FORMAT}")
        return role

    def refuse(self, fault: str) -> InputRefused:
        return refusal(self.path, fault)

    def unknown_type(self, kind: str) -> InputRefused:
        return self.refuse(
            f"has the type {clip(kind, 80)!r}, which cannot be kept here. "
            f"Replace it with text, or leave it out. {CHECK_FORMAT}"
        )

    def unread(self) -> Json:
        """The fields that were not taken and are not empty, here and within, by their paths."""
        left = {key: value for key, value in self.left.items() if not _is_empty(value)}
        if sign := sign_of_tool_use(left) or next((k for k in _CONTENT_KEYS if k in left), ""):
            raise self.refuse(
                f"holds {sign}, which the model would not see. "
                f"Convert that, or leave it out. {CHECK_FORMAT}"
            )
        found = {f"{self.path}.{key}": self._plain(key, value) for key, value in left.items()}
        for inner in self._inner:
            found |= inner.unread()
        return found

    def _plain(self, key: str, value: Any) -> Any:
        """A row from a database has dates and UUIDs, which become strings."""
        try:
            return to_jsonable_python(value, inf_nan_mode="strings")
        except ValueError:
            raise self._wrong(key, value, "plain JSON, or leave it out") from None

    def _open_all(self, key: str, values: Iterable[Any] | None) -> list["Fields"]:
        if not isinstance(values, list | tuple | None):
            raise self._wrong(key, values, "a list")
        self._limits.check_parts(len(values := values or ()), f"{self.path}.{key}")
        return [self._open(value, f"{self.path}.{key}[{at}]") for at, value in enumerate(values)]

    def _open(self, value: Any, path: str) -> "Fields":
        self._inner.append(inner := Fields(value, path, self._limits))
        return inner

    def _wrong(self, key: str, value: Any, wanted: str) -> InputRefused:
        found = "missing" if value is None else f"of type {type(value).__name__}"
        return refusal(f"{self.path}.{key}", f"is {found}. Give {wanted}.")


def _spelled_plainly(role: str) -> str:
    return role.strip().lower()


def _is_empty(value: object) -> bool:
    return value is None or (isinstance(value, str | list | tuple | dict) and not value)
