"""Finding a sheet's header and its records, among titles, gaps, totals and notes.

A row that is taken for a record by mistake may be paid, and one that is taken for a title is lost.
So a row is passed over only where it can be nothing else, and any doubt is a refusal. The user
settles it by giving the table's rows.
"""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from perdure.core.text import clip
from perdure.tables.sheets import Row, Sheet, Span, Unreadable
from perdure.tables.totals import totals

_ROWS_SAMPLED, _MOST_NAMED = 100, 5
# A number, an amount, a date, a time, an IBAN or an error, none of which is likely as a heading.
_VALUE = re.compile(
    r"[-+(]?(?:[$€£] ?|[A-Z]{3} )?\d[\d\s.,:/'T-]*(?:[%$€£)Z]|(?<= )[A-Z]{3})?"
    r"|[A-Z]{2}\d\d(?: ?[A-Z\d]){11,30}|#[A-Z/0]+[!?]?"
)


@dataclass(frozen=True)
class Table:
    columns: list[str]
    rows: list[Row]
    """The records, each with one cell for each column."""
    remarks: list[str]
    """What was taken for granted, worded to follow the file's name."""


def find_table(sheet: Sheet, span: Span | None = None, known: Collection[str] = ()) -> Table:
    """`known` has names, in lower case, that mark a row as the header."""
    rows = [row for row in sheet.rows if not span or span.has(row.number)]
    if not rows:
        raise Unreadable("has nothing in those rows. Give others" if span else "is empty. Fill it")
    at = 0 if span else _header_at(sheet, rows, known)
    header = rows[at]
    body = [row for row in rows[at + 1 :] if not _repeats(sheet, header, row)]
    places = _columns(sheet, header, body)
    _check_cells(sheet, header, body)
    suspects = list(_suspects(sheet, header, body))
    if suspects and not (span and span.last):
        raise _not_an_item(sheet, header, body, suspects)
    remarks = list(_remarks(sheet, span, header, body, suspects))
    if list(places.values()) != list(range(width := len(places))):
        body = [row._replace(cells=[_cell(row, at) for at in places.values()]) for row in body]
    body = [
        row if len(row.cells) == width else row._replace(cells=(row.cells + [""] * width)[:width])
        for row in body
    ]
    return Table(list(places), body, remarks)


def _repeats(sheet: Sheet, header: Row, row: Row) -> bool:
    """Files that were joined into one repeat their header, and may have another order."""
    if _first(row).casefold() not in map(str.casefold, header.cells):
        return False
    ours, theirs = (
        [cell.casefold() for cell in one.cells[: _extent(one)]] for one in (header, row)
    )
    if ours != theirs and len(ours) > 1 and sorted(ours) == sorted(theirs):
        raise Unreadable(
            f"has {_shown(sheet, row)}, which is its header in another order. "
            "Put the columns below it in the order of those above"
        )
    return ours == theirs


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


def _suspects(sheet: Sheet, header: Row, body: Sequence[Row]) -> Iterator[tuple[Row, str]]:
    """The rows that may be no items, each with what is the matter with it."""
    width, hidden = _filled(header), set(sheet.hidden_rows)
    sums = {row.number for row in totals(body)}
    for at, row in enumerate(body):
        first, is_last = _first(row), row is body[-1]
        if row.number in sums:
            yield row, "looks like a total"
        elif row.number in hidden:
            yield row, "is hidden or filtered out"
        elif _filled(row) == 1 < width and (
            first.startswith("#")
            or (row.follows_gap and is_last)
            or (width > 2 and _cell(header, row.cells.index(first)).lower() != "input")
        ):
            yield row, "looks like a note"
        elif (row.follows_gap or not at) and _heads(row, body[at + 1 : at + 10]):
            yield row, "looks like another header"


def _not_an_item(
    sheet: Sheet, header: Row, body: Sequence[Row], suspects: Sequence[tuple[Row, str]]
) -> Unreadable:
    (row, matter), more = suspects[0], _numbers([row for row, _ in suspects[1:]])
    # Ending the table before a subtotal or a hidden row would lose the items below it.
    ends_it = "header" in matter or body[-len(suspects)] is row
    without = f"end the table before it with --rows {header.number}-{row.number - 1}, "
    return Unreadable(
        f"has {_shown(sheet, row)}, which {matter}. "
        f"{f'See also {sheet.unit} {more}. ' if more else ''}"
        f"Delete it, {without if ends_it and row is not body[0] else ''}"
        f"or make it an item with --rows {header.number}-{body[-1].number}"
    )


def _remarks(
    sheet: Sheet,
    span: Span | None,
    header: Row,
    body: Sequence[Row],
    suspects: Sequence[tuple[Row, str]],
) -> Iterator[str]:
    if not span and sheet.rows[0] is not header:
        yield f"has a header that is at {sheet.unit} {header.number}. All above it is left out"
    if below := [row for row in sheet.rows if span and span.last and row.number > span.last]:
        yield f"goes on below --rows, at {sheet.unit} {_numbers(below)}. That is left out"
    for row, matter in suspects[:_MOST_NAMED]:
        yield f"has {_shown(sheet, row)}, which {matter}. By --rows it is an item"
    if short := [row for row in body if sheet.delimiter and len(row.cells) < _extent(header)]:
        yield f"has fewer values than columns at line {_numbers(short)}. The last count as empty"


def _numbers(rows: Sequence[Row]) -> str:
    more = f" and {len(rows) - _MOST_NAMED:,} more" if rows[_MOST_NAMED:] else ""
    return ", ".join(str(row.number) for row in rows[:_MOST_NAMED]) + more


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
