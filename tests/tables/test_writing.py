import csv
import io
from decimal import Decimal

import pytest

from perdure.tables.writing import csv_lines


def written(*cells, delimiter=","):
    text = b"".join(csv_lines([cells], delimiter)).decode()
    assert text.startswith("\ufeff") and text.endswith("\r\n")
    [row] = csv.reader(io.StringIO(text[1:], newline=""), delimiter=delimiter)
    return row


@pytest.mark.parametrize(
    "text", ["=1+1", "+49 30", "-2+A1", "- a list", "@SUM(A1)", "\tx", "\rx", " \n=1", "\uff1d1"]
)
def test_text_that_looks_like_a_formula_stays_text(text):
    assert written(text) == [f"'{text}"]


def test_other_cells_are_unchanged():
    texts = ["-12.50", "-1.234,5", "a=b", 'say "hi",\nthen go', "007", "é"]
    assert written(*texts, -3, Decimal("-0.10"), None) == [*texts, "-3", "-0.10", ""]
    assert written("\ud800") == ["\ufffd"]


def test_a_spreadsheet_that_also_splits_at_semicolons_finds_no_formula():
    assert b"".join(csv_lines([["a;=1"]])).endswith(b'"a;=1"\r\n')


def test_semicolons_bring_decimal_commas():
    assert written(12.5, Decimal("0.10"), "1.2", delimiter=";") == ["12,5", "0,10", "1.2"]
