"""Images and files, sorted into what providers can read and what they cannot."""

import base64
from dataclasses import dataclass
from email.message import Message
from urllib.parse import unquote, unquote_to_bytes

from perdure.core.messages import DataBlock
from perdure.models.formatting.sanitising import clean
from perdure.plumbing.text_decoding import NotText, decode

_PDF = "application/pdf"
# How each format that all providers read begins, in base64.
_SIGNATURES = {
    "iVBORw0KGg": "image/png",
    "/9j/": "image/jpeg",
    "R0lGOD": "image/gif",
    "JVBERi": _PDF,
}
_READABLE = {*_SIGNATURES.values(), "image/webp"}
_TEXT_ENDINGS = ("json", "jsonl", "/xml", "+xml", "yaml", "/toml", "/javascript", "/sql", "/csv")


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

    def note(self, cause: str | None = None) -> str:
        """What the model reads where the content itself cannot be sent."""
        details = ", ".join(filter(None, [self.name, self.media_type, self.url]))
        details += f". {cause}" if cause else ""
        return f"[An attachment that cannot be shown here: {details}]"


Part = str | Attachment


def part_of(block: DataBlock) -> Part:
    """An attachment if providers read this type, the content of a text file, or else a note."""
    data, url = block.source.data, block.source.url
    header = ""
    if url and url.startswith("data:"):
        (header, data), url = _split_data_url(url), None
    media_type = _media_type(block.source.media_type, data or "")
    file = Attachment(media_type, block.name and clean(block.name), data, url and clean(url))
    if media_type in _READABLE and (data or (url or "").startswith(("https://", "http://"))):
        return file
    charset = _charset(header) or _charset(block.source.media_type)
    is_text = charset or media_type.startswith("text/") or media_type.endswith(_TEXT_ENDINGS)
    return _text(file, data, charset) if is_text and data is not None else file.note()


def text_only(parts: list[Part]) -> str | None:
    """All the parts as one text, unless one is an attachment."""
    texts = [part for part in parts if isinstance(part, str)]
    return "\n\n".join(texts) if len(texts) == len(parts) else None


def _text(file: Attachment, data: str, charset: str | None) -> str:
    try:
        # Unless it validates, the decoder skips what is not base64, and garbles all that follows.
        text = decode(base64.b64decode("".join(data.split()), validate=True), charset)
    except NotText as cause:
        return file.note(f"It {cause}. As text, it must be UTF-8 or declare its true charset.")
    except ValueError:
        return file.note("Its data is not valid base64.")
    return f"[Attached: {file.name or file.media_type}]\n{text}"


def _split_data_url(url: str) -> tuple[str, str]:
    """The media type that a `data:` URL declares, and its content in base64."""
    header, _, content = clean(url).removeprefix("data:").partition(",")
    if header.lower().endswith(";base64"):
        return header, unquote(content)
    return header, base64.b64encode(unquote_to_bytes(content)).decode()


def _charset(media_type: str) -> str | None:
    headers = Message()
    headers["content-type"] = " ".join(clean(media_type).split())
    return headers.get_content_charset()


def _media_type(declared: str, data: str) -> str:
    # A mislabelled image would be rejected in every later request of the session.
    for signature, media_type in _SIGNATURES.items():
        if data.startswith(signature):
            return media_type
    return clean(declared).partition(";")[0].strip().lower().replace("image/jpg", "image/jpeg")
