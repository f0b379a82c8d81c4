"""Reading the file of a batch. All of it is checked before anything starts."""

import gc
import json
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any, NamedTuple

from perdure import settings
from perdure.cli.terminal import user_input
from perdure.core.base_record import Json
from perdure.core.errors import ConfigurationError, InputRefused
from perdure.core.inputs import read_messages
from perdure.core.records.limits import Limits
from perdure.core.text import clip
from perdure.tables.delimited import read_delimited
from perdure.tables.layout import Table, find_table
from perdure.tables.reading import Text, read_file
from perdure.tables.sheets import Sheet, Span, Unreadable
from perdure.tables.values import DateOrder, DecimalMark, plain_values
from perdure.tables.workbooks import Workbook

_FORM = 'Write each item on one line, as a "string" or an {object}.'
_OWN_COLUMNS = ("input", "id")
RESULT_COLUMNS = ("in_doubt", "waits_for", "unpriced_calls")
"""The columns by which a table of results is known."""
_JSON_START = re.compile(r'\s*(?:[\[{]|"(?:[^"\\\r\n]|\\.)*+"[ \t]*(?:[\r\n]|$))')
_JSON_TOKEN = re.compile(r'"(?:[^"\\]|\\.)*+"|[^\s"]')
_BETWEEN_ITEMS = re.compile(r"[\s,]*")


class Line(NamedTuple):
    number: int
    input: Any
    passed_on: Json
    """What the line's result repeats, so that the two can be joined."""


@dataclass(frozen=True, kw_only=True)
class FileOptions:
    """The user's answers to what a file leaves open."""

    sheet: str | None = None
    rows: str | None = None
    dates: DateOrder | None = None
    decimal: DecimalMark | None = None
    encoding: str | None = None


@dataclass
class BatchFile:
    lines: list[Line]
    unit: str = "line"
    """What the lines' numbers count."""
    table: Table | None = None
    """The table as it was written, if the file is one."""
    delimiter: str = ","
    remarks: list[str] = field(default_factory=list)
    """What was taken for granted in reading it."""


@contextmanager
def _no_collections() -> Iterator[None]:
    """Rows make no cycles, and each full collection would walk all that have been read so far."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_no_collections()
def read(path: str, options: FileOptions | None = None) -> BatchFile:
    name, options = "stdin" if path == "-" else path, options or FileOptions()
    try:
        content = read_file(
            user_input.read_bytes(path), charset=options.encoding, sheet=options.sheet
        )
        file = _read(name, content, options)
    except Unreadable as cause:
        raise ConfigurationError(f"{name} {cause}.") from None
    if not file.lines:
        advice = "Put each in a row below the header." if file.table else _FORM
        raise ConfigurationError(f"{name} has no items. {advice}")
    if isinstance(content, Text) and content.guessed:
        file.remarks.append(
            f"{name} is not UTF-8, and is read as {content.guessed}. "
            "If it is in another encoding, name that with --encoding."
        )
    return file


def _read(name: str, content: Text | Workbook, options: FileOptions) -> BatchFile:
    span = _span(options.rows)
    if isinstance(content, Workbook):
        return _from_sheet(name, _only_sheet(content), span, options)
    if options.sheet is not None:
        raise Unreadable("is no workbook, so it has no sheets. Leave --sheet out")
    if not _is_json(name, content.text):
        return _from_sheet(name, read_delimited(content.text, span), span, options)
    if span or options.dates or options.decimal:
        raise Unreadable(
            "is JSON, and --rows, --dates and --decimal are for tables. Leave them out"
        )
    if (elements := _array_elements(content.text)) is not None:
        return BatchFile(_checked(name, "item", enumerate(elements, 1)), "item")
    # Not `splitlines`, which also splits at characters that a JSON string may hold as they are.
    # Files that were joined into one each bring their byte order mark.
    texts = (text.lstrip("\ufeff").strip() for text in re.split(r"\r\n?|\n", content.text))
    return BatchFile(_checked(name, "line", (one for one in enumerate(texts, 1) if one[1])))


def _span(rows: str | None) -> Span | None:
    if rows is None:
        return None
    if found := re.fullmatch(r"([1-9]\d{0,8})(?:-([1-9]\d{0,8})?)?", rows):
        span = Span(int(found[1]), int(found[2]) if found[2] else None)
        if span.has(span.first + 1):
            return span
    raise ConfigurationError(
        f"--rows is {rows!r}. Give the header's number and the last item's, as in 3-120, or 3-."
    )


def _is_json(name: str, text: str) -> bool:
    """The name comes first, so that JSON with a broken first line is not taken for a table."""
    suffix = PurePath(name).suffix.lower()
    if suffix in (".csv", ".tsv"):
        return False
    return suffix in (".json", ".jsonl", ".ndjson") or bool(_JSON_START.match(text))


def _only_sheet(workbook: Workbook) -> Sheet:
    if len(workbook.sheets) == 1:
        return workbook.sheets[0]
    if not (names := [sheet.name for sheet in workbook.sheets] or workbook.hidden):
        raise Unreadable("is empty. Fill it, or choose another sheet")
    fault = "several sheets" if workbook.sheets else "cells only in hidden sheets, if at all"
    raise Unreadable(f"has {fault}: {clip(', '.join(map(repr, names)), 500)}. Choose with --sheet")


def _from_sheet(name: str, sheet: Sheet, span: Span | None, options: FileOptions) -> BatchFile:
    written = find_table(sheet, span, _OWN_COLUMNS)
    if set(RESULT_COLUMNS) <= set(written.columns):
        raise Unreadable(
            "holds a batch's results, and every row of it would run again. To resume what failed, "
            "give the first file and --retry-failed. Otherwise delete the results' columns"
        )
    table = plain_values(
        written, sheet, dates=options.dates, decimal=options.decimal, untouched=_OWN_COLUMNS
    )
    keys = [one.lower() if one.lower() in _OWN_COLUMNS else one for one in table.columns]
    if len(set(keys)) < len(keys):
        raise Unreadable("has two columns named input, or two named id. Rename one")
    records = ((row.number, dict(zip(keys, row.cells, strict=True))) for row in table.rows)
    lines = _checked(name, sheet.unit, records)
    remarks = [f"{name} {remark}." for remark in table.remarks]
    return BatchFile(lines, sheet.unit, written, sheet.delimiter or ",", remarks)


def _array_elements(text: str) -> list[str] | None:
    """Each element on one line, with its numbers as written, if all of `text` is one array."""
    if not text.lstrip().startswith("["):
        return None
    try:
        json.loads(text)
    except json.JSONDecodeError as error:
        if error.msg == "Extra data":  # they are JSON Lines, of which the first is a list
            return None
        where = f"line {error.lineno}, column {error.colno}"
        raise Unreadable(f"is not JSON ({error.msg}, {where}). Correct it") from None
    except (ValueError, RecursionError):
        raise Unreadable("is nested too deeply, or has too long a number. Correct it") from None
    return [
        "".join(f"{one} " if one in ",:" else one for one in _JSON_TOKEN.findall(element))
        for element in _elements(text.strip()[1:-1])
    ]


def _elements(inside: str) -> Iterator[str]:
    decoder, end = json.JSONDecoder(), 0
    while (gap := _BETWEEN_ITEMS.match(inside, end)) and gap.end() < len(inside):
        _, end = decoder.raw_decode(inside, gap.end())
        yield inside[gap.end() : end]


def _checked(name: str, unit: str, items: Iterable[tuple[int, str | Json]]) -> list[Line]:
    """An item is JSON text, or a table's record."""
    limits, lines = settings.limits(), list[Line]()
    for number, item in items:
        try:
            line = _from_json(number, item) if isinstance(item, str) else _from_record(number, item)
            _check(line, limits)
        except InputRefused as error:
            raise ConfigurationError(f"{name}, {unit} {number}: {error}") from None
        lines.append(line)
    return lines


def _from_json(number: int, text: str) -> Line:
    try:
        value = json.loads(text)
    except json.JSONDecodeError as error:
        raise InputRefused(f"It is not JSON ({error.msg}, column {error.colno}). {_FORM}") from None
    except (ValueError, RecursionError):
        raise InputRefused(f"It is nested too deeply, or has too long a number. {_FORM}") from None
    match value:
        case str():
            return Line(number, value, {})
        case {"input": _}:
            return _from_record(number, value)
        case {"role": _, "content": _}:
            return Line(number, value, _id_of(value))
        case dict():  # a record, which the model reads exactly as it was written
            return Line(number, text, _id_of(value))
    kind = "a list" if isinstance(value, list) else json.dumps(value)
    raise InputRefused(f"It is {kind}. {_FORM}")


def _from_record(number: int, record: Json) -> Line:
    if "input" not in record:
        return Line(number, json.dumps(record, ensure_ascii=False), _id_of(record))
    others = {key: value for key, value in record.items() if key not in _OWN_COLUMNS}
    return Line(number, record["input"], ({"fields": others} if others else {}) | _id_of(record))


def _id_of(record: Json) -> Json:
    return {"id": record["id"]} if "id" in record else {}


def _check(line: Line, limits: Limits) -> None:
    if not read_messages(line.input, limits) or not str(line.input).strip():
        raise InputRefused("Its input is empty. Give one, or remove it.")
