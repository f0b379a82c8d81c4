"""Bytes as text, for attachments, files and pipes alike.

A byte order mark decides the encoding, then a declared charset, and otherwise it is UTF-8. That is
the rule of the WHATWG Encoding standard, which `webencodings` implements. Nothing is guessed: a
wrong guess yields text that looks right, so what does not decode is reported instead.
"""

import webencodings

BINARY = "is binary, or else UTF-32, or UTF-16 without a byte order mark"


class NotText(ValueError):
    """The message gives the cause, worded to follow the name of what was read."""


def decode(data: bytes, charset: str | None = None) -> str:
    """All of `data` as text, without its byte order mark. Raises `NotText`."""
    try:
        text: str = webencodings.decode(data, charset or webencodings.UTF8, "strict")[0]
    except LookupError:
        raise NotText(f"declares the charset {charset!r:.60}, which is not supported") from None
    except UnicodeDecodeError as error:
        raise NotText(_cause(error, charset)) from None
    if "\0" in text:
        raise NotText(BINARY)
    return text


def _cause(error: UnicodeDecodeError, charset: str | None) -> str:
    # The codecs of most declared charsets call themselves only "charmap".
    encoding = error.encoding if error.encoding.startswith("utf") else str(charset)
    if b"\0" in error.object and encoding == "utf-8":
        return BINARY
    return f"is not valid {encoding.upper()}, from the byte {error.object[error.start]:#04x} on"
