"""Images and files, sorted into what providers can read and what they cannot."""

import base64
from dataclasses import dataclass

from perdure.core.messages import DataBlock
from perdure.models.wire import clean

_PDF = "application/pdf"
# How each format that all providers read begins, in base64.
_SIGNATURES = {
    "iVBORw0KGg": "image/png",
    "/9j/": "image/jpeg",
    "R0lGOD": "image/gif",
    "JVBERi": _PDF,
}
_READABLE = {*_SIGNATURES.values(), "image/webp"}
_TEXT_ENDINGS = ("/json", "+json", "/xml", "+xml", "yaml", "/toml", "/javascript", "/sql")


@dataclass(frozen=True, slots=True)
class Attachment:
    """An image or a PDF, with either base64 `data` or an HTTP `url`."""

    media_type: str
    name: str | None
    data: str | None
    url: str | None

    @property
    def is_image(self) -> bool:
        return self.media_type != _PDF

    @property
    def filename(self) -> str:
        return self.name or "document.pdf"

    @property
    def uri(self) -> str:
        return self.url or f"data:{self.media_type};base64,{self.data}"

    def note(self) -> str:
        """What the model reads where the content itself cannot be sent."""
        details = ", ".join(filter(None, [self.name, self.media_type, self.url]))
        return f"[An attachment that cannot be shown here: {details}]"


Part = str | Attachment


def part_of(block: DataBlock) -> Part:
    """An attachment if providers read this type, the content of a text file, or else a note."""
    data, url = block.source.data, block.source.url
    if url and url.startswith("data:"):
        data, url = url.partition(";base64,")[2], None
    media_type = _media_type(block.source.media_type, data or "")
    file = Attachment(media_type, block.name and clean(block.name), data, url and clean(url))
    if media_type in _READABLE and (data or (url or "").startswith(("https://", "http://"))):
        return file
    if data and (media_type.startswith("text/") or media_type.endswith(_TEXT_ENDINGS)):
        try:
            text = base64.b64decode(data).decode(errors="replace")
        except ValueError:
            return file.note()
        return f"[Attached: {file.name or media_type}]\n{clean(text)}"
    return file.note()


def text_only(parts: list[Part]) -> str | None:
    """All the parts as one text, unless one is an attachment."""
    texts = [part for part in parts if isinstance(part, str)]
    return "\n\n".join(texts) if len(texts) == len(parts) else None


def _media_type(declared: str, data: str) -> str:
    # A mislabelled image would be rejected in every later request of the session.
    for signature, media_type in _SIGNATURES.items():
        if data.startswith(signature):
            return media_type
    return clean(declared).partition(";")[0].strip().lower().replace("image/jpg", "image/jpeg")
