"""Bytes as text with no guess, for pipes, skills, declared charsets and the workspace's files.

A byte order mark decides the encoding, then a declared charset, and otherwise it is UTF-8. That is
the rule of the WHATWG Encoding standard, which `webencodings` implements. What does not decode
is reported, since a wrong guess would ruin a file that is written back. Attachments and batches,
which are only read, have their encoding detected in `tables/reading.py`.
"""

import codecs
import io

import webencodings

BINARY = "holds NUL bytes, as do binary files, UTF-32, and UTF-16 without a byte order mark"
UNDECODABLE = "\udcff"
"""Stands for bytes that do not decode. Unlike U+FFFD, a lone surrogate is in no valid text."""
FLAG_UNDECODABLE = "perdure.flag"
"""The codec error handler that puts it in their place."""


def _flag(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeDecodeError)
    return UNDECODABLE, error.end


codecs.register_error(FLAG_UNDECODABLE, _flag)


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


def encoding_of(head: bytes) -> str:
    """The encoding of a stream that begins with `head`. Raises `NotText` if it is binary."""
    text, encoding = webencodings.decode(head, webencodings.UTF8)
    if "\0" in text:
        raise NotText(BINARY)
    return str(encoding.name)


def open_text(stream: io.BufferedReader) -> io.TextIOWrapper:
    """A stream as text, without its byte order mark, and with `\\n` for every line ending.

    Bytes that do not decode become `UNDECODABLE`. Raises `NotText` if the stream is binary.
    """
    head = stream.peek()
    encoding = encoding_of(head)
    if head.startswith(mark := "\ufeff".encode(encoding)):
        stream.read(len(mark))
    return io.TextIOWrapper(stream, encoding, FLAG_UNDECODABLE)


def is_flawed(text: str) -> bool:
    """Whether part of `text` did not decode, or is binary."""
    return UNDECODABLE in text or "\0" in text


def _cause(error: UnicodeDecodeError, charset: str | None) -> str:
    # The codecs of most declared charsets call themselves only "charmap".
    encoding = error.encoding if error.encoding.startswith("utf") else str(charset)
    if b"\0" in error.object and encoding == "utf-8":
        return BINARY
    return f"is not valid {encoding.upper()}, from the byte {error.object[error.start]:#04x} on"
