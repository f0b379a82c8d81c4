"""Finding a sheet's header and its records, among titles, gaps, totals and notes.

A row that is taken for a record by mistake may be paid, and one that is taken for a title is lost.
So a row is passed over only where it can be nothing else, and any doubt is a refusal. The user
settles it by giving the table's rows.
"""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from perdure.core.text import clip
from perdure.tables.sheets import Row, Sheet, Span, Unreadable

_ROWS_SAMPLED = 100
# A number, an amount, a date or a time, none of which is likely as the name of a column.
_VALUE = re.compile(r"[-+(]?[$€£]? ?\d[\d\s.,:/'T-]*[%$€£)Z]?")
_TOTAL = re.compile(
    r"(?:(?:grand |sub-? ?)?total[es]?|totaal|sum(?:me|ma|a)?|gesamt(?:summe)?|итого|合計|合计)\b",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Table:
    columns: list[str]
    rows: list[Row]
    """The records, each with one cell for each column."""
    header_number: int


def find_table(sheet: Sheet, span: Span | None = None, known: Collection[str] = ()) -> Table:
    """`known` has names, in lower case, that mark a row as the header."""
    rows = [row for row in sheet.rows if not span or span.has(row.number)]
    if not rows:
        raise Unreadable("has nothing in those rows. Give others" if span else "is empty. Fill it")
    at = 0 if span else _header_at(sheet, rows, known)
    header = rows[at]
    # Files that were joined into one repeat their header.
    body = [row for row in rows[at + 1 :] if row.cells != header.cells]
    places = _columns(sheet, header, body)
    _check_cells(sheet, header, body)
    if not (span and span.last):
        _check_records(sheet, header, body, known)
    if list(places.values()) != list(range(width := len(places))):
        body = [row._replace(cells=[_cell(row, at) for at in places.values()]) for row in body]
    body = [
        row if len(row.cells) == width else row._replace(cells=(row.cells + [""] * width)[:width])
        for row in body
    ]
    return Table(list(places), body, header.number)


def _header_at(sheet: Sheet, rows: Sequence[Row], known: Collection[str]) -> int:
    sample = rows[:_ROWS_SAMPLED]
    if (at := next((at for at, row in enumerate(sample) if _filled(row) > 1), None)) is None:
        return _header_of_one_column(sheet, sample, known)
    # Lines such as "Account:, 123" may come first. The table is wider than all of them.
    for later in range(at + 1, len(sample) - 1):
        widest = max(map(_extent, sample[:later]))
        if _is_wordy(sample[later]) and min(map(_extent, sample[later : later + 2])) > widest:
            at = later
            break
    header, above = sample[at], sample[:at]
    if not _is_wordy(header):
        raise _no_header(sheet, header)
    pairs = [row for row in above if _filled(row) > 1]
    is_a_table = len(pairs) > 1 and not all(_first(row).endswith(":") for row in pairs)
    is_certain = header.follows_gap or _names(header, known) or _heads(header, sample[at + 1 :])
    if above and (is_a_table or not is_certain or any(_names(row, known) for row in above)):
        raise Unreadable(
            f"may have its header at {_shown(sheet, above[0])} or at {_shown(sheet, header)}. "
            f"Say which, as in --rows {header.number}-"
        )
    return at


def _header_of_one_column(sheet: Sheet, rows: Sequence[Row], known: Collection[str]) -> int:
    """A plain list has no header, and its first line must not be lost for one."""
    for at, row in enumerate(rows):
        if _names(row, known) and (not at or row.follows_gap):
            return at
    header, *body = rows
    are_sentences = " " not in _first(header) and all(" " in _first(row) for row in body)
    if _is_wordy(header) and (
        (are_sentences and _first(header).isidentifier()) or _heads(header, body)
    ):
        return 0
    raise _no_header(sheet, header)


def _no_header(sheet: Sheet, row: Row) -> Unreadable:
    return Unreadable(
        f"seems to have no header: {_shown(sheet, row)} could be an item. Add a {sheet.unit} that "
        f"names the columns, or give the header's {sheet.unit}, as in --rows {row.number}-"
    )


def _columns(sheet: Sheet, header: Row, body: Sequence[Row]) -> dict[str, int]:
    """The name and the place of each column that has a name or a value."""
    names = {at: " ".join(cell.split()) for at, cell in enumerate(header.cells) if cell}
    if 0 not in names and any(row.cells[0] for row in body):  # as pandas writes its index
        names = {0: "(unnamed)"} | names
    for name, count in Counter(names.values()).items():
        if count > 1:
            raise Unreadable(f"has {count} columns named {clip(name, 80)!r}. Rename all but one")
    is_unbroken = max(names) + 1 == len(names)
    for row in body:
        for at in range(len(names) if is_unbroken else 0, len(row.cells)):
            if row.cells[at] and at not in names:
                quoting = f"put a value that holds {sheet.delimiter!r} in quotes, "
                raise Unreadable(
                    f"has {clip(row.cells[at], 80)!r} at {sheet.unit} {row.number}, in a column "
                    f"that the header at {sheet.unit} {header.number} does not name. Name it, "
                    f"{quoting if sheet.delimiter else ''}or give the table's own --rows"
                )
    return {name: at for at, name in names.items()}


def _check_cells(sheet: Sheet, header: Row, body: Sequence[Row]) -> None:
    inside = Span(header.number + 1, body[-1].number if body else 0)
    for number in filter(inside.has, sheet.uncalculated_rows):
        raise Unreadable(
            f"has a formula at row {number} whose value was never saved. "
            "Open it in a spreadsheet, and save it again"
        )
    for number in filter(inside.has, sheet.merged_rows):
        if number >= body[0].number:
            raise Unreadable(
                f"has a cell that is merged over rows {number - 1} and {number}, and may count "
                "for one of them or for each. Unmerge it, and fill in each row"
            )


def _check_records(sheet: Sheet, header: Row, body: Sequence[Row], known: Collection[str]) -> None:
    """Refuse a row that may be a total, a note or another header."""
    width = _filled(header)
    for at, row in enumerate(body):
        filled, first, is_last = _filled(row), _first(row), row is body[-1]
        if (total := _TOTAL.match(first)) and (filled < width or len(first) <= total.end() + 1):
            kind = "a total"
        elif filled == 1 < width and (
            first.startswith("#")
            or (row.follows_gap and is_last)
            or (width > 2 and _cell(header, row.cells.index(first)).lower() != "input")
        ):
            kind = "a note"
        elif (row.follows_gap or not at) and _heads(row, body[at + 1 : at + 10]):
            kind = "another header"
        else:
            continue
        without = f"end the table before it with --rows {header.number}-{row.number - 1}, "
        raise Unreadable(
            f"has {_shown(sheet, row)}, which looks like {kind}. Delete it, {without if at else ''}"
            f"or make it an item with --rows {header.number}-{body[-1].number}"
        )


def _heads(row: Row, below: Sequence[Row]) -> bool:
    """Whether a row has only words, and one of them stands over a column of values."""

    def has_values(at: int) -> bool:
        cells = [cell for one in below if (cell := _cell(one, at))]
        return 2 * sum(bool(_VALUE.fullmatch(cell)) for cell in cells) > len(cells)

    return _is_wordy(row) and any(has_values(at) for at, cell in enumerate(row.cells) if cell)


def _names(row: Row, known: Collection[str]) -> bool:
    return any(cell.lower() in known for cell in row.cells)


def _is_wordy(row: Row) -> bool:
    return not any(map(_VALUE.fullmatch, row.cells))


def _filled(row: Row) -> int:
    return len(row.cells) - row.cells.count("")


def _extent(row: Row) -> int:
    return max(at for at, cell in enumerate(row.cells, 1) if cell)


def _first(row: Row) -> str:
    return next(filter(None, row.cells))


def _cell(row: Row, at: int) -> str:
    return row.cells[at] if at < len(row.cells) else ""


def _shown(sheet: Sheet, row: Row) -> str:
    return f"{sheet.unit} {row.number} ({clip(', '.join(filter(None, row.cells)), 60)!r})"
