"""Telling an image or a PDF by its first bytes, since providers reject a mislabelled one."""

import re

_SIGNATURES = {
    "image/png": rb"\x89PNG\r\n\x1a\n",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/gif": rb"GIF8[79]a",
    "image/webp": rb"(?s)RIFF.{4}WEBP",
    "application/pdf": rb"%PDF-\d",
}
MEDIA_TYPES = frozenset(_SIGNATURES)
"""The formats that every provider reads."""


def media_type_of(head: bytes) -> str | None:
    """Return the media type of an image or a PDF from its first 12 bytes, or else None."""
    return next((kind for kind, magic in _SIGNATURES.items() if re.match(magic, head)), None)
