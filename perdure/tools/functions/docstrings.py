"""Separating what a Google, NumPy or Sphinx docstring says of parameters from all the rest.

The rest goes to the model just as it was written, so this works on lines and renders nothing.
A parser such as griffe keeps no positions, and drops text that it cannot place.
"""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from textwrap import dedent

_TITLE = r"(?:(?:keyword|other) )?(?:args|arguments|params|parameters)"
_GOOGLE_TITLE = re.compile(rf"\s*{_TITLE}:\s*", re.IGNORECASE)
_NUMPY_TITLE = re.compile(rf"\s*{_TITLE}\s*", re.IGNORECASE)
_UNDERLINE = re.compile(r"\s*-{3,}\s*")
_NAMES = r"(?P<names>[\\*`]*\w+`?(?:, *[\\*`]*\w+`?)*)"
_GOOGLE_ENTRY = re.compile(rf"\s*(?:[-*] )?{_NAMES}\s*(?:\(.*?\))?\s*(?::|--? )(?P<text>.*)")
_NUMPY_ENTRY = re.compile(rf"\s*{_NAMES}\s*(?::.*)?(?P<text>)")
_SPHINX_ENTRY = re.compile(
    r"\s*:(?:(?P<type>type)|param|parameter|arg|argument|key|keyword) "
    r"(?:[^:]*? )?(?P<names>[\\*]*\w+) ?:(?P<text>.*)"
)


@dataclass(frozen=True)
class _Entry:
    names: list[str]
    text: str
    lines: range
    title: range
    """The lines that open the entry's section."""


class Docstring:
    def __init__(self, text: str) -> None:
        self._lines = text.splitlines()
        self._entries = list(self._find_entries())
        self.notes = {name: e.text for e in self._entries for name in e.names if e.text}
        """What the docstring says of each parameter."""

    def description(self, keep: Collection[str] = ()) -> str:
        """The docstring without its entries for parameters, except the entries named in `keep`."""
        kept = [entry for entry in self._entries if set(entry.names) & set(keep)]
        dropped = {at for entry in self._entries for at in (*entry.title, *entry.lines)}
        dropped -= {at for entry in kept for at in (*entry.title, *entry.lines)}
        lines: list[str] = []
        for at, line in enumerate(self._lines):
            widens_gap = at - 1 in dropped and not line.strip() and lines and not lines[-1].strip()
            if at not in dropped and not widens_gap:
                lines.append(line)
        return "\n".join(lines).strip()

    def _find_entries(self) -> Iterator[_Entry]:
        for at, line in enumerate(self._lines):
            if _GOOGLE_TITLE.fullmatch(line):
                yield from self._section(range(at, at + 1), _GOOGLE_ENTRY)
            elif _NUMPY_TITLE.fullmatch(line) and self._is_underlined(at):
                yield from self._section(range(at, at + 2), _NUMPY_ENTRY)
            elif found := _SPHINX_ENTRY.fullmatch(line):
                yield self._entry(at, found, range(0))

    def _section(self, title: range, form: re.Pattern[str]) -> Iterator[_Entry]:
        at = self._next_text(title.stop)
        indent = self._indent(at)
        while self._indent(at) == indent >= 0 and not self._is_underlined(at):
            found = form.fullmatch(self._lines[at])
            # Where the entries are not indented, only its lack of text gives the next title away.
            is_flush = form is _GOOGLE_ENTRY and indent <= self._indent(title.start)
            if is_flush and not (found and found["text"].strip()):
                return
            if found:
                yield self._entry(at, found, title)
            at = self._next_text(self._end_of_block(at))

    def _entry(self, at: int, found: re.Match[str], title: range) -> _Entry:
        end = self._end_of_block(at)
        text = found["text"].strip() + "\n" + dedent("\n".join(self._lines[at + 1 : end]))
        is_type = found.groupdict().get("type")
        names = re.findall(r"\w+", found["names"])
        return _Entry(names, "" if is_type else text.strip(), range(at, end), title)

    def _end_of_block(self, start: int) -> int:
        """The line after `start` and all that is indented beneath it."""
        end = start + 1
        while self._indent(following := self._next_text(end)) > self._indent(start):
            end = following + 1
        return end

    def _next_text(self, at: int) -> int:
        while at < len(self._lines) and not self._lines[at].strip():
            at += 1
        return at

    def _indent(self, at: int) -> int:
        """The line's indentation. Past the last line it is -1, which ends every block."""
        return len(self._lines[at]) - len(self._lines[at].lstrip()) if at < len(self._lines) else -1

    def _is_underlined(self, at: int) -> bool:
        return at + 1 < len(self._lines) and bool(_UNDERLINE.fullmatch(self._lines[at + 1]))
