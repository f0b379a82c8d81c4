"""A workbook's cells as text, and the workbooks that are refused."""

import datetime as dt
import resource
from zipfile import ZIP_STORED

import pytest

from perdure.tables import workbooks
from perdure.tables.reading import read_file
from perdure.tables.sheets import Unreadable
from tests.support.workbooks import SHEET, ods, packed, parts_of, xlsx

SMALL = xlsx([["id", "amount"], ["a", 1250]])
PARTS = parts_of(SMALL)
COMPOUND_FILE = bytes.fromhex("d0cf11e0a1b11ae1").ljust(1024, b"\0")


def cells(data):
    return [row.cells for row in read_file(data).sheets[0].rows]


def test_each_kind_of_cell_is_text_as_a_person_would_write_it():
    shown = {
        "42": 42,
        "0.3": 0.1 + 0.2,
        "0.00000012": 1.2e-7,
        "123456789012345": 123456789012345,
        "007": "007",
        "TRUE": True,
        "2030-01-31": dt.date(2030, 1, 31),
        "2030-01-31 09:30:00": dt.datetime(2030, 1, 31, 9, 30),
        "09:30:00": dt.time(9, 30),
        "30:00:05": dt.timedelta(hours=30, seconds=5),
        "#N/A": "#N/A",
        "=A1*2": "=A1*2",  # openpyxl saves no value for it
    }
    assert cells(xlsx([list(shown.values())])) == [list(shown)]


def test_zeros_that_a_format_adds_are_kept():
    def pad(sheet):
        for place, format in {"B2": "00000", "C2": r"00\-00\-00", "D2": "00", "E2": "0.00"}.items():
            sheet[place].number_format = format

    assert cells(xlsx([[], [None, 123, 10203, 1234, 7]], pad)) == [
        ["00123", "01-02-03", "1234", "7"]
    ]


def test_a_formula_with_a_saved_value_gives_that():
    parts = parts_of(xlsx([[2, "=A1*2"]]))
    parts[SHEET] = parts[SHEET].replace(b"<v />", b"<v/>").replace(b"<v/>", b"<v>4</v>")
    parts[SHEET] = parts[SHEET].replace(b"<v></v>", b"<v>4</v>")
    assert cells(packed(parts)) == [["2", "4"]]


def test_an_open_document_is_read_too():
    cell = '<table:table-cell office:value-type="float" office:value="12.5"/>'
    assert cells(ods(f"<table:table-row>{cell}</table:table-row>")) == [["12.5"]]


def far_cell(place):
    return xlsx([["a"]], lambda sheet: sheet.__setitem__(place, 1))


def one_text_many_times():
    """A cell of 30,000 characters, repeated to make 3 GB."""
    text = f"<text:p>{'x' * 30_000}</text:p>"
    repeats = 'table:number-columns-repeated="100" office:value-type="string"'
    cell = f"<table:table-cell {repeats}>{text}</table:table-cell>"
    return ods(f'<table:table-row table:number-rows-repeated="1000">{cell}</table:table-row>')


REFUSED = {
    "cut short": (lambda: SMALL[:-100], "is damaged"),
    "a changed digit": (
        lambda: packed(PARTS, ZIP_STORED).replace(b">1250<", b">9250<"),
        "is damaged.*checksum",
    ),
    "broken XML": (lambda: packed(PARTS | {SHEET: PARTS[SHEET][:-90]}), "is damaged"),
    "another archive": (lambda: packed({"word/document.xml": "<a/>"}), "is no workbook"),
    "a broken xls": (lambda: COMPOUND_FILE, "is damaged"),
    "encrypted": (lambda: COMPOUND_FILE + "EncryptedPackage".encode("utf-16-le"), "a password"),
    "large": (lambda: SMALL.ljust(20 * 2**20 + 1), "over 20 MB"),
    "the last cell": (lambda: far_cell("XFD1048576"), "spans over 5,000,000 cells.*stray"),
    "a range of 3 GB": (lambda: far_cell("CL1048576"), "(memory|cells).*stray"),
    "a wide range": (lambda: far_cell("F900000"), "spans over 5,000,000 cells"),
    "one text many times": (one_text_many_times, "memory|characters"),
}


@pytest.mark.parametrize(("make", "cause"), REFUSED.values(), ids=REFUSED)
def test_a_workbook_is_refused_quickly_and_by_name(make, cause, monkeypatch):
    monkeypatch.setattr(workbooks, "MOST_MEMORY", 300 * 2**20)
    data, before = make(), resource.getrusage(resource.RUSAGE_CHILDREN).ru_utime
    with pytest.raises(Unreadable, match=cause):
        read_file(data)
    assert resource.getrusage(resource.RUSAGE_CHILDREN).ru_utime - before < 2


def test_the_unpacked_size_and_the_text_are_bounded(monkeypatch):
    with pytest.raises(Unreadable, match="holds over 10 characters"):
        read_file(SMALL, most_characters=10)
    monkeypatch.setattr(workbooks, "MOST_UNPACKED_BYTES", 2**20)
    with pytest.raises(Unreadable, match="unpacks to over 1 MB"):
        read_file(packed(PARTS | {SHEET: PARTS[SHEET] + b" " * 2**20}))


def test_a_declared_range_that_no_cell_fills_does_no_harm():
    sheet = PARTS[SHEET].replace(b'ref="A1:B2"', b'ref="A1:XFD1048576"')
    assert sheet != PARTS[SHEET] and cells(packed(PARTS | {SHEET: sheet})) == cells(SMALL)
