"""Sums of money, and how they are written. What has no price is never shown as free."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, Protocol

from perdure.core.messages import ProviderToolBlock, ResultState
from perdure.core.records.session_records import UsageRow

UNPRICED = "unpriced"


class HasCost(Protocol):
    """Any record with a sum in USD, and the number of calls that this sum leaves out."""

    @property
    def cost(self) -> float | None: ...
    @property
    def unpriced_calls(self) -> int: ...


class Cost(NamedTuple):
    cost: float | None = None
    unpriced_calls: int = 0


def total_cost(parts: Iterable[HasCost]) -> Cost:
    every = list(parts)
    known = [part.cost for part in every if part.cost is not None]
    return Cost(sum(known) if known else None, sum(part.unpriced_calls for part in every))


def dollars(of: HasCost, *, rounds: bool = False) -> str:
    """As in `$0.0123`, `$0.0123 + unpriced` or `unpriced`. It is empty if nothing was spent.

    One call often costs a fraction of a cent. With `rounds`, a larger sum is in whole cents.
    """
    if not of.cost and of.unpriced_calls:
        return UNPRICED
    if of.cost is None:
        return ""
    digits = 2 if rounds and not 0 < of.cost < 0.1 else 4
    known = "<$0.0001" if 0 < of.cost < 0.0001 else f"${of.cost:,.{digits}f}"
    return f"{known} + {UNPRICED}" if of.unpriced_calls else known


def what_is_left_out(rows: Sequence[UsageRow]) -> str:
    """A sentence to go under these rows' cost. It is empty if all of them have a price."""
    calls, tokens = total_cost(rows).unpriced_calls, sum(row.unpriced_tokens for row in rows)
    if not calls:
        return ""
    their_tokens = f"{tokens:,} token{'s' * (tokens != 1)} in " if tokens else ""
    return (
        f"The cost leaves out {their_tokens}{calls:,} call{'s' * (calls != 1)} "
        "of models or providers' tools with no known price."
    )


def fee_of(tool: ProviderToolBlock) -> str:
    """A tool's fee in words. One that still runs has none yet."""
    if tool.fee is None:
        return "" if tool.state == ResultState.RUNNING else UNPRICED
    return dollars(Cost(tool.fee)) if tool.fee else "no fee"
