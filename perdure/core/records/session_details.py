"""Whose a session is, and what it is filed under."""

from collections.abc import Mapping

from pydantic import Field

from perdure.core.base_record import Record
from perdure.core.errors import InputRefused
from perdure.core.records.limits import Limits
from perdure.core.text import clip, scrub, utf8_size

Labels = Mapping[str, str]


class SessionDetails(Record):
    owner: str | None = None
    labels: dict[str, str] = Field(default_factory=dict)
    title: str | None = None


def read_details(
    limits: Limits, owner: str | None = None, labels: Labels | None = None, title: str | None = None
) -> SessionDetails:
    """Refuse what the store could not keep, or could not look up."""
    if owner is not None:
        limits.check_id(owner, "owner")
    if title is not None:
        _check_text(limits, title, "title", "title_bytes")
    if not isinstance(labels, Mapping | None):
        raise InputRefused(f"labels is a {type(labels).__name__}. Give a dict of strings.")
    if len(labels := labels or {}) > limits.labels:
        raise limits.exceeded("labels", f"The number of labels, {len(labels)},")
    for name, value in labels.items():
        _check_text(limits, name, "name of a label", "label_bytes")
        _check_text(limits, value, f"label {name!r}", "label_bytes")
    if "" in labels:
        raise InputRefused("A label has an empty name. Give it one.")
    return SessionDetails(owner=owner, labels=dict(sorted(labels.items())), title=title)


def has_labels(labels: Labels, wanted: Labels) -> bool:
    return wanted.items() <= labels.items()


def _check_text(limits: Limits, text: object, what: str, limit: str) -> None:
    if not isinstance(text, str):
        raise InputRefused(f"The {what} is {clip(repr(text), 80)}. Give a string.")
    if "\0" in text or scrub(text) != text:
        raise InputRefused(f"The {what} holds a NUL or is not valid Unicode. Leave that out.")
    if (size := utf8_size(text)) > getattr(limits, limit):
        raise limits.exceeded(limit, f"The {what}, {size} bytes,")
