"""Usage as the figures that the charts are drawn from."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date, timedelta

from perdure import UsageRow
from perdure.extending import total_cost


@dataclass(frozen=True)
class Bar:
    label: str
    tokens: int = 0
    cost: float | None = None
    unpriced_calls: int = 0


def total(label: str, rows: Sequence[UsageRow]) -> Bar:
    return Bar(label, sum(row.total_tokens for row in rows), *total_cost(rows))


def by_day(rows: Sequence[UsageRow], first: date, days: int) -> list[Bar]:
    """A bar for every day, also for those on which nothing was spent."""
    every = (str(first + timedelta(number)) for number in range(days))
    return [total(day, [row for row in rows if row.day == day]) for day in every]


def largest(rows: Sequence[UsageRow], by: str, most: int = 6) -> list[Bar]:
    """The groups with the most tokens, and then all others as one."""
    ranked = sorted(rows, key=lambda row: -row.total_tokens)
    named = ranked if len(ranked) <= most else ranked[: most - 1]
    bars = [total(getattr(row, by) or f"No {by}", [row]) for row in named]
    others = ranked[len(named) :]
    return [*bars, total(f"{len(others):,} others", others)] if others else bars
