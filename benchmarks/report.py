"""Findings, and their form in Markdown."""

import math
import operator
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Self

Relation = Literal["<", "≤", "≥"]
_HOLDS = {"<": operator.lt, "≤": operator.le, "≥": operator.ge}


@dataclass(frozen=True)
class Target:
    name: str
    figure: float
    relation: Relation
    limit: float
    verdict: Literal["met", "missed", "not judged"]

    @classmethod
    def judge(
        cls, name: str, figure: float, relation: Relation, limit: float, *, in_full: bool = True
    ) -> Self:
        """A run that was not made `in_full`, with the target's own load, gives no verdict."""
        verdict = "met" if _HOLDS[relation](figure, limit) else "missed"
        return cls(name, figure, relation, limit, verdict if in_full else "not judged")


@dataclass(frozen=True)
class Section:
    title: str
    rows: Sequence[Sequence[str]]
    """The first is the header."""
    remark: str = ""
    targets: Sequence[Target] = ()
    samples: dict[str, Any] = field(default_factory=dict)

    def __str__(self) -> str:
        header, *body = self.rows
        table = "\n".join(
            f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *body)
        )
        return "\n\n".join(filter(None, (f"## {self.title}", table, self.remark))) + "\n"


def scoreboard(targets: Iterable[Target]) -> Section:
    rows = [(t.name, number(t.figure), f"{t.relation} {t.limit:g}", t.verdict) for t in targets]
    return Section("Targets", [("Target", "Figure", "Limit", "Verdict"), *rows])


def number(value: float) -> str:
    """Three significant digits, or all the whole ones."""
    return f"{value:,.0f}" if abs(value) >= 99.95 else f"{value:#.3g}"


def summary(samples: Sequence[float]) -> str:
    """The median, with the quartiles in brackets."""
    low, high = percentile(samples, 25), percentile(samples, 75)
    return f"{number(statistics.median(samples))} ({number(low)} to {number(high)})"


def percentile(samples: Sequence[float], rank: float) -> float:
    """By nearest rank, so it is always a value that was seen."""
    return sorted(samples)[math.ceil(rank / 100 * len(samples)) - 1]
