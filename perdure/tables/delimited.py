"""Text as a sheet, whichever of the usual delimiters it has."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from itertools import groupby, islice

from perdure.tables.sheets import Row, Sheet, Span, Unreadable

# Of two that fit equally, the earlier wins, since a comma is the likeliest to be part of a value.
_DELIMITERS = "\t;|,"
_NO_DELIMITER = "\x1f"
_LINES_SAMPLED = 200
_DECLARATION = re.compile(r'"?sep=(.)"?\s*', re.IGNORECASE)
# Programs write ="007" so that Excel keeps the zeros.
_KEPT_AS_TEXT = re.compile(r'="([^"]*)"')
# The module's own limit of 128 KB, for the whole process, is less than a message may hold.
csv.field_size_limit(2**31 - 1)


def read_delimited(text: str, span: Span | None = None) -> Sheet:
    # Files that were joined into one each bring their byte order mark, and DOS ends one with ^Z.
    lines = io.StringIO(text.rstrip("\x1a"), newline=None).readlines()
    lines = [line.lstrip("\ufeff") for line in lines]
    declared = _DECLARATION.fullmatch(lines[0]) if lines else None
    skipped = max(span.first - 1 if span else 0, 1 if declared else 0)
    last = (span and span.last) or len(lines)
    # What is below the table may be anything, so it is only counted.
    below = [Row(n, [line], False) for n, line in enumerate(lines[last:], last + 1) if line.strip()]
    lines = lines[skipped:last]
    if declared:
        delimiter = declared[1]
    else:
        # Where the header is known, only a delimiter that it has can be the table's.
        possible = [one for one in _DELIMITERS if not span or one in "".join(lines[:1])]
        fits = {one: _fit(lines, one) for one in possible}
        delimiter = max(fits, key=fits.__getitem__, default=_NO_DELIMITER)
        delimiter = delimiter if any(fits.get(delimiter, ())) else _NO_DELIMITER
    rows = [*_rows(lines, delimiter, skipped), *below]
    return Sheet(rows, delimiter="," if delimiter == _NO_DELIMITER else delimiter)


def _fit(lines: list[str], delimiter: str) -> tuple[int, int]:
    """The longest run of rows that a delimiter splits, and how many it splits alike.

    `csv.Sniffer` goes by all lines, so a title or a column of decimal commas misleads it. A run
    tells them apart, since only the true delimiter is in the header as well.
    """
    reader = csv.reader(islice(lines, _LINES_SAMPLED), delimiter=delimiter, skipinitialspace=True)
    widths = [len(cells) for cells in reader if "".join(cells).strip(f" {_DELIMITERS}")]
    runs = [len(list(run)) for is_split, run in groupby(widths, lambda n: n > 1) if is_split]
    alike = Counter(width for width in widths if width > 1)
    return max(runs, default=0), max(alike.values(), default=0)


def _rows(lines: list[str], delimiter: str, skipped: int) -> Iterator[Row]:
    # Unless it is strict, the reader takes all that follows a stray quote for one value.
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    number, has_begun, follows_gap = skipped + 1, False, False
    try:
        for cells in reader:
            if any(cells := [_cell(text) for text in cells]):
                yield Row(number, cells, follows_gap)
                has_begun = True
            number, follows_gap = skipped + reader.line_num + 1, has_begun and not any(cells)
    except csv.Error as error:
        raise Unreadable(
            f"has a quote at line {number} that is not closed where its value ends ({error}). "
            'Put the whole value in quotes, and write each quote inside it as ""'
        ) from None


def _cell(text: str) -> str:
    kept = _KEPT_AS_TEXT.fullmatch(text) if text.startswith("=") else None
    return kept[1] if kept else text.strip("\0").strip()
