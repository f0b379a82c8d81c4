"""The bank of `perdure demo --web`. Its books are a file, so that they outlive a killed worker."""

import json
from pathlib import Path

from perdure import settings

SLOW_ORDER = "58"


def pay(order: str, dollars: float, reference: str) -> None:
    """Pay, every time. For the slow order, the bank's first answer to each reference is lost."""
    payment = {"order": order, "dollars": dollars, "reference": reference}
    is_first = payment not in _payments()
    with _books().open("a", encoding="utf-8") as books:
        print(json.dumps(payment), file=books)
    if order == SLOW_ORDER and is_first:
        raise TimeoutError("the bank did not answer in time")


def statement() -> list[str]:
    return [f"${one['dollars']:.2f} for order {one['order']}" for one in _payments()]


def _payments() -> list[dict[str, str | float]]:
    lines = _books().read_text(encoding="utf-8").splitlines() if _books().exists() else []
    return [json.loads(line) for line in lines]


def _books() -> Path:
    return settings.home() / "bank.jsonl"
