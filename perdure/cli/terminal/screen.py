"""Writing to the user. Whatever passes through here stays text, whoever wrote it."""

import json
import shlex
import sys
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime, timedelta
from typing import TextIO

from rich.cells import cell_len, chop_cells
from rich.console import Console
from rich.segment import Segment, SegmentLines
from rich.style import Style
from rich.text import Text

from perdure.core.text import BLANK, visible

# A piece of a line, with its style if it has one.
Span = str | tuple[str, str]

# Ordinary writing needs these: line ends, tabs, other widths of space, and joiners.
_TYPOGRAPHY = "\n\t\u00a0\u2002\u2003\u2009\u202f\u3000\u200c\u200d"
_GUTTER = "  │ "


def exact(text: str) -> str:
    """One line in which every character can be seen."""
    return BLANK.sub(lambda blank: ascii(blank[0])[1:-1], visible(text))


def readable(text: str) -> str:
    """Prose, with whatever could steer a terminal spelled out."""
    return visible(text.replace("\r\n", "\n"), keep=_TYPOGRAPHY)


def command(name: str, *arguments: str, options: Sequence[str] = ()) -> str:
    """A command to paste into a shell."""
    if any(argument.startswith("-") for argument in arguments):
        return shlex.join(["perdure", name, *options, "--", *arguments])
    return shlex.join(["perdure", name, *arguments, *options])


def local_time(moment: datetime) -> str:
    return f"{moment.astimezone():%Y-%m-%d %H:%M:%S %Z}"


def age(span: timedelta) -> str:
    """A span of time, in its largest whole unit."""
    for unit in ("day", "hour", "minute"):
        if (whole := span // timedelta(**{f"{unit}s": 1})) > 0:
            return count(whole, unit)
    return "less than a minute"


def label_list(labels: Mapping[str, str]) -> str:
    return shlex.join(f"{name}={value}" for name, value in labels.items())


def count(number: int, one: str, many: str | None = None) -> str:
    return f"{number:,} {one if number == 1 else many or one + 's'}"


class Screen(Console):
    """A stream. Use these methods rather than `print`, which trusts what it is given."""

    def __init__(self, stream: TextIO) -> None:
        if reconfigure := getattr(stream, "reconfigure", None):
            reconfigure(errors="backslashreplace")
        super().__init__(
            file=stream, force_terminal=stream.isatty(), markup=False, emoji=False, highlight=False
        )

    def on_broken_pipe(self) -> None:
        self.quiet = True
        raise BrokenPipeError

    def say(self, *spans: Span, style: str = "") -> None:
        """One line, which is never cut or broken."""
        styled = ((span, style) if isinstance(span, str) else span for span in spans)
        self.print(Text.assemble(*((visible(text), own) for text, own in styled)), soft_wrap=True)

    def quote(self, lines: Iterable[str], style: str = "") -> int:
        """Someone else's lines, behind a bar so that none passes for ours. Returns their height."""
        rows = [readable(row).expandtabs(4) for line in lines for row in line.split("\n")]
        if self.is_terminal:  # by cell rather than by word, which would swallow spaces
            width = max(self.width - len(_GUTTER), 2)
            rows = [piece for row in rows for piece in chop_cells(row, width) or [""]]
        gutter, own = Segment(_GUTTER, Style(dim=True)), Style.parse(style)
        quoted = ([gutter, Segment(row, own)] for row in rows)
        self.print(SegmentLines(quoted, new_lines=True), crop=False)
        return len(rows)

    def table(self, rows: Sequence[Mapping[str, str]]) -> None:
        """Rows of cells by their heads. A column with nothing in it is left out."""
        if not rows:
            return
        heads = [head for head in rows[0] if any(row[head] for row in rows)]
        cells = [heads, *([exact(row[head]) or "-" for head in heads] for row in rows)]
        widths = [min(max(map(cell_len, column)), 40) for column in zip(*cells, strict=True)]
        for row in cells:
            padded = (c + " " * (w - cell_len(c)) for c, w in zip(row, widths, strict=True))
            self.say("  ".join(padded).rstrip(), style="bold" if row is heads else "")

    def prose(self, text: str) -> None:
        """Text as it was written, for a pipe."""
        print(readable(text).rstrip("\n"), file=self.file, flush=True)

    def json(self, value: object, *, indent: int | None = 2) -> None:
        print(json.dumps(value, indent=indent), file=self.file, flush=True)


# What a command was asked for goes to `out`; remarks, progress and questions go to `err`.
out, err = Screen(sys.stdout), Screen(sys.stderr)


def report(as_json: bool, outcome: object, words: str, screen: Screen = out) -> None:
    """Tell what a command has done: as JSON on stdout, or else in words on `screen`."""
    if as_json:
        out.json(outcome)
    else:
        screen.say(words)
