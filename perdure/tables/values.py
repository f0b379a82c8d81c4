"""Dates and numbers in one spelling, whichever country's a table has.

The model sees one record at a time, so it cannot tell whether 01/02/2030 is in January, or whether
1.234 is over a thousand. The rest of the column often can. Nothing is parsed into a float, so
leading zeros and every digit stay.
"""

import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Literal
from unicodedata import normalize

from perdure.tables.layout import Table
from perdure.tables.sheets import Sheet, Unreadable

DateOrder = Literal["dmy", "mdy", "text"]
DecimalMark = Literal["point", "comma", "text"]
Readings = Mapping[str, str]
"""What a cell stands for, under each convention that it fits."""

_FRACTION_AND_ZONE = r"(?:\.\d+)?(?: ?[A-Z]{1,5})?(?: ?[-+][\d:]+)?"
_TIME = rf"(?:,? (\d\d?):(\d\d)(?::(\d\d))?(?: ?([AP]M))?({_FRACTION_AND_ZONE}))?"
_DATE = re.compile(rf"(\d\d?|\d{{4}})([./-])(\d\d?)\2(\d\d?|\d{{4}}){_TIME}", re.I | re.ASCII)
_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_MONTH = rf"(?P<month>{'|'.join(_MONTHS)})[a-z]{{0,6}}\.?"
_NAMED_DATES = (
    re.compile(rf"(?P<day>\d\d?)[ -]{_MONTH}[ -](?P<year>\d{{4}})", re.I | re.ASCII),
    re.compile(rf"{_MONTH} (?P<day>\d\d?),? (?P<year>\d{{4}})", re.I | re.ASCII),
)
_ORDERS = ("dmy", "mdy")
_PLAIN = re.compile(r"-?\d+(?:\.\d+)?", re.ASCII)
# As accountants write them: (12.50), or 12.50-.
_NEGATIVE = re.compile(r"\((\d.*)\)|(\d.*)-")
_SPACES = "' \u2019"
_NUMBERS = {
    name: re.compile(
        rf"([-+]?)(\d+|[1-9]\d{{0,2}}(?:[{group}{_SPACES}]\d{{3}})+)(?:[{mark}](\d+))?", re.ASCII
    )
    for name, mark, group in (("point", ".", ","), ("comma", ",", "."))
}
_ROUNDED = re.compile(r"\d(?:[.,]\d{1,5})?E\+[12]\d")


@dataclass(frozen=True)
class _Kind:
    """Dates or numbers."""

    read: Callable[[str], Readings | None]
    """Gives None for a cell that is not of this kind."""
    option: str
    conventions: tuple[str, str]


def plain_values(
    table: Table,
    sheet: Sheet,
    *,
    dates: DateOrder | None = None,
    decimal: DecimalMark | None = None,
    untouched: Collection[str] = (),
) -> Table:
    """The table with ISO dates and decimal points. `untouched` names columns, in lower case."""
    places = [at for at, name in enumerate(table.columns) if name.lower() not in untouched]
    columns = {at: _distinct(table, at) for at in places}
    changes: dict[int, dict[str, str]] = {at: {} for at in places}
    remarks = list(table.remarks)
    if dates != "text":
        remarks += _respell(_Kind(_date, "--dates", _ORDERS), columns, dates, sheet, changes)
    if decimal != "text":
        _check_not_rounded(table, sheet)
        read = _number_reader(sheet, decimal)
        amounts = {at: cells for at, cells in columns.items() if any(map(_is_amount, cells))}
        numbers = _Kind(read, "--decimal", ("point", "comma"))
        remarks += _respell(numbers, amounts, decimal, sheet, changes)
    table = replace(table, remarks=remarks)
    if not any(changes.values()):
        return table
    spellings = [changes.get(at, {}) for at in range(len(table.columns))]
    rows = [
        row._replace(
            cells=[new.get(old, old) for new, old in zip(spellings, row.cells, strict=True)]
        )
        for row in table.rows
    ]
    return replace(table, rows=rows)


def _distinct(table: Table, at: int) -> dict[str, int]:
    """The column's cells, each with the number of its first row."""
    cells: dict[str, int] = {}
    for row in table.rows:
        cells.setdefault(row.cells[at], row.number)
    cells.pop("", None)
    return cells


def _respell(
    kind: _Kind,
    columns: Mapping[int, dict[str, int]],
    given: str | None,
    sheet: Sheet,
    changes: dict[int, dict[str, str]],
) -> list[str]:
    """A column follows the given convention, or else its own cells, or else the other columns.

    Returns a remark on each column that only the others have settled.
    """
    remarks = []
    read: dict[int, dict[str, Readings]] = {}
    for at, cells in columns.items():
        found = {cell: one for cell in cells if (one := kind.read(cell)) is not None}
        if 2 * len(found) >= len(cells):  # in a column of prose, a cell only looks like one
            read[at] = found
    of_table = _proven(one for found in read.values() for one in found.values())
    for at, found in read.items():
        proven = [given] if given else _proven(found.values()) or of_table
        for cell, readings in found.items():
            meanings = {readings.get(one) for one in proven or kind.conventions}
            if len(meanings) > 1 or (meaning := meanings.pop()) is None:
                raise _unclear(kind, cell, readings, f"{sheet.unit} {columns[at][cell]}", proven)
            if meaning != cell:
                changes[at][cell] = meaning
        open_cells = (cell for cell, readings in found.items() if len(set(readings.values())) > 1)
        if not (given or _proven(found.values())) and (example := next(open_cells, None)):
            remarks.append(
                f"has {example!r} at {sheet.unit} {columns[at][example]}, which is read as "
                f"{changes[at].get(example, example)} by its other columns. See {kind.option}"
            )
    return remarks


def _proven(cells: Iterable[Readings]) -> list[str]:
    """The conventions that some cell fits alone."""
    return sorted({name for readings in cells if len(readings) == 1 for name in readings})


def _unclear(
    kind: _Kind, cell: str, readings: Readings, where: str, proven: list[str]
) -> Unreadable:
    as_text = f"give {kind.option} text to pass such cells on as they are"
    if len(readings) > 1:
        choices = " or ".join(f"{kind.option} {name}" for name in readings)
        fault = f"could be {' or '.join(readings.values())}. Give {choices}"
    elif not readings:
        fault = "is no date, or lacks its century. Write it as 2030-01-31"
    elif len(proven) > 1:
        fault = "is written another way than others in its column. Write them all alike"
    else:
        fault = f"does not fit {kind.option} {proven[0]}. Correct it"
    return Unreadable(f"has {cell!r} at {where}, which {fault}, or {as_text}")


def _date(cell: str) -> Readings | None:
    if not (found := _DATE.fullmatch(cell)):
        return _named_date(cell)
    first, mark, second, third, *time = found.groups()
    if len(first) == 4:
        if mark == "-":
            return dict.fromkeys(_ORDERS, cell)
        iso = _iso(first, second, third, time)
        return dict.fromkeys(_ORDERS, iso) if iso and mark == "/" else None
    if len(third) < 4:  # with other marks, it is as likely a version or a sort code
        return {} if mark == "/" and len(third) == 2 else None
    day_first, month_first = _iso(third, second, first, time), _iso(third, first, second, time)
    if mark == ".":  # no country writes the month first with points
        month_first = day_first
    return {name: iso for name, iso in (("dmy", day_first), ("mdy", month_first)) if iso}


def _named_date(cell: str) -> Readings | None:
    for pattern in _NAMED_DATES:
        if found := pattern.fullmatch(cell):
            month = str(_MONTHS.index(found["month"].lower()) + 1)
            iso = _iso(found["year"], month, found["day"], [None] * 5)
            return dict.fromkeys(_ORDERS, iso) if iso else {}
    return None


def _iso(year: str, month: str, day: str, time: list[str | None]) -> str | None:
    hours, minutes, seconds = (int(part or 0) for part in time[:3])
    if half := time[3]:
        hours = hours % 12 + (12 if half.upper() == "PM" else 0)
    try:
        moment = datetime(int(year), int(month), int(day), hours, minutes, seconds)
    except ValueError:
        return None
    return f"{moment}{time[4]}" if time[0] else str(moment.date())


def _number_reader(sheet: Sheet, given: DecimalMark | None) -> Callable[[str], Readings | None]:
    """How much a point or a comma leaves open depends on the kind of file."""
    pointed_texts = set(sheet.pointed_texts)

    def in_a_workbook(cell: str) -> Readings | None:
        """A cell that was a number there has a decimal point, whatever the option says."""
        if _PLAIN.fullmatch(cell) and cell not in pointed_texts:
            return dict.fromkeys(_NUMBERS, cell)
        return {"point": cell} if given and cell in sheet.pointed_numbers else _number(cell)

    def among_commas(cell: str) -> Readings | None:
        """Where commas delimit, a point is a decimal point, and "3,4" is as likely a list."""
        readings = _number(cell)
        if readings and "," not in cell:
            return dict.fromkeys(_NUMBERS, readings.get("point", cell))
        if readings and "point" not in readings and "." not in cell:
            return {"comma": readings["comma"], "text": cell}
        return readings

    if sheet.delimiter is None:
        return in_a_workbook
    return among_commas if sheet.delimiter == "," and not given else _number


def _number(cell: str) -> Readings | None:
    cell = cell if cell.isascii() else normalize("NFKC", cell).replace("\u2212", "-")
    if negative := _NEGATIVE.fullmatch(cell):
        cell = f"-{negative[1] or negative[2]}"
    readings = {}
    for name, pattern in _NUMBERS.items():
        if found := pattern.fullmatch(cell):
            sign, whole, fraction = found.groups()
            whole = whole if whole.isdigit() else "".join(filter(str.isdigit, whole))
            readings[name] = f"{sign}{whole}.{fraction}" if fraction else f"{sign}{whole}"
    return readings or None


def _is_amount(cell: str) -> bool:
    """Unless some cell has a fraction, groups of digits may be a phone number or an address."""
    if (negative := _NEGATIVE.fullmatch(cell)) and (negative[1] or negative[2]).isdigit():
        return True
    readings = _number(cell) if "." in cell or "," in cell else None
    return any("." in one for one in (readings or {}).values())


def _check_not_rounded(table: Table, sheet: Sheet) -> None:
    for row in table.rows:
        for cell in row.cells:
            if "E+" in cell and _ROUNDED.fullmatch(cell):
                raise Unreadable(
                    f"has {cell!r} at {sheet.unit} {row.number}, which is how a spreadsheet cuts a "
                    "long number short. Save that column as text, or give --decimal text to pass "
                    "it on as it is"
                )
