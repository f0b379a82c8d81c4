"""Images and files, sorted into what providers can read and what they cannot."""

import base64
from contextlib import suppress
from dataclasses import dataclass
from email.message import Message
from pathlib import PurePosixPath
from urllib.parse import unquote, unquote_to_bytes

from perdure.core.media_types import MEDIA_TYPES, media_type_of
from perdure.core.messages import DataBlock
from perdure.models.formatting.sanitising import clean

_PDF = "application/pdf"
_TEXT_ENDINGS = ("json", "jsonl", "/xml", "+xml", "yaml", "/toml", "/javascript", "/sql", "/csv")
_TABLE_TYPES = ("spreadsheet", "excel", "csv", "-separated-values")
# Browsers and mail programs give these where they do not know a file's type.
_UNKNOWN_TYPES = ("", "application/octet-stream", "binary/octet-stream", "application/unknown")
_TABLE_SUFFIXES = (".csv", ".tsv", ".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_OTHER_TYPE = "Its type is not read. Attach a PNG, JPEG, GIF, WebP, PDF, text or workbook."
AT_A_URL = "It is only a URL, which is not fetched. Attach its data."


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
    """An attachment if providers read this type, the text of a file, or else a note.

    Reading a file blocks. `are_large` says so of any request that has one.
    """
    return _read(block)[0]


def why_unreadable(block: DataBlock) -> str | None:
    """The cause and the remedy, if `part_of` gives a note."""
    return _read(block)[1]


def text_only(parts: list[Part]) -> str | None:
    """All the parts as one text, unless one is an attachment."""
    texts = [part for part in parts if isinstance(part, str)]
    return "\n\n".join(texts) if len(texts) == len(parts) else None


def _read(block: DataBlock) -> tuple[Part, str | None]:
    data, url = block.source.data, block.source.url
    header = ""
    if url and url.startswith("data:"):
        (header, data), url = _split_data_url(url), None
    media_type = _media_type(block.source.media_type, data or "")
    file = Attachment(media_type, block.name and clean(block.name), data, url and clean(url))
    if media_type in MEDIA_TYPES and (data or (url or "").startswith(("https://", "http://"))):
        return file, None
    charset = _charset(header) or _charset(block.source.media_type)
    if data is None:
        return file.note(), AT_A_URL
    if not (charset or _may_hold_text(file)):
        return file.note(), "It is empty. Attach it again." if not data else _OTHER_TYPE

    from perdure.models.formatting.file_texts import text_of_file  # it loads chardet

    text, remark, cause = text_of_file(data, charset)
    if cause:
        return file.note(cause), cause
    heading = f"{file.name or file.media_type} ({remark})" if remark else file.name or media_type
    return f"[Attached: {heading}]\n{text}", None


def _may_hold_text(file: Attachment) -> bool:
    """Windows gives a CSV file the type of an Excel workbook, so the bytes tell the two apart."""
    kind = file.media_type
    return (
        kind.startswith("text/")
        or kind.endswith(_TEXT_ENDINGS)
        or any(word in kind for word in _TABLE_TYPES)
        or (kind in _UNKNOWN_TYPES and bool(file.data))
        or PurePosixPath(file.name or "").suffix.lower() in _TABLE_SUFFIXES
    )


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
    with suppress(ValueError):
        if media_type := media_type_of(base64.b64decode(data[:16])):
            return media_type
    return clean(declared).partition(";")[0].strip().lower().replace("image/jpg", "image/jpeg")
