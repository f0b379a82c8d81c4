"""Telling a row that adds up others from a record. Paying it would pay those others twice."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from decimal import Decimal

from perdure.tables.sheets import Row

_WORD = r"(?:grand |sub-? ?)?total[es]?|totaal|sum(?:me|ma|a)?|gesamt\w*|ergebnis|итого|合計|合计"
_IS_LABEL = re.compile(rf"(?:{_WORD})\W?", re.IGNORECASE)
_HAS_LABEL = re.compile(rf"(?:{_WORD})\b|.{{0,60}}\b(?:{_WORD}|balance|saldo)\W?$", re.IGNORECASE)
_AMOUNT = re.compile(r"\D{0,4}?(-?\d[\d ',.]{0,30}?)(?:[.,](\d\d?))?\D{0,4}", re.ASCII)


def totals(body: Sequence[Row]) -> Iterator[Row]:
    """A label such as "Total" tells one. So does a sum, beside a gap or a label that is less clear.

    A sum alone does not, since a column of 1, 2 and 3 has one.
    """
    sums, always_filled = _Sums(body), set(range(len(body[0].cells))) if body else set()
    for at, row in enumerate(body):
        filled = {place for place, cell in enumerate(row.cells) if cell}
        has_new_gap = not always_filled <= filled
        # A label stands before the amounts. Further right, such words are a memo's.
        has_label = any(_HAS_LABEL.match(row.cells[place]) for place in sorted(filled)[:2])
        is_named = has_label and (has_new_gap or _IS_LABEL.fullmatch(row.cells[min(filled)]))
        if is_named or ((has_label or has_new_gap) and at > 1 and sums.are_in(at)):
            yield row
        else:
            always_filled &= filled


class _Sums:
    """The columns' sums, which are worked out only as far as they are asked for."""

    def __init__(self, body: Sequence[Row]) -> None:
        self._body, self._added = body, 0
        self._sums: dict[int, Decimal] = defaultdict(Decimal)

    def are_in(self, at: int) -> bool:
        """Whether a cell of that row is the sum of all above it, and no mere count of 1 and 2."""
        for row in self._body[self._added : at]:
            for place, amount in _amounts(row):
                self._sums[place] += amount
        self._added = at
        return any(
            abs(amount) > 3 and self._sums[p] == amount for p, amount in _amounts(self._body[at])
        )


def _amounts(row: Row) -> Iterator[tuple[int, Decimal]]:
    """Whichever mark a table has, one before one or two last digits is its decimal mark."""
    for place, cell in enumerate(row.cells):
        if found := _AMOUNT.fullmatch(cell):
            yield place, Decimal(f"{re.sub(r'[^-0-9]', '', found[1]) or 0}.{found[2] or 0}")
