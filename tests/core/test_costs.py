"""What has no price is never written as a number."""

import pytest

from perdure.core.costs import Cost, dollars, fee_of, total_cost
from tests.support.provider_turns import FOUND, SEARCH


@pytest.mark.parametrize(
    ("parts", "exact", "rounded"),
    [
        ([], "", ""),
        ([Cost(0.0)], "$0.0000", "$0.00"),
        ([Cost(1e-6)], "<$0.0001", "<$0.0001"),
        ([Cost(1234.5)], "$1,234.5000", "$1,234.50"),
        ([Cost(None, 1)], "unpriced", "unpriced"),
        ([Cost(0.0), Cost(None, 1)], "unpriced", "unpriced"),
        ([Cost(0.01), Cost(0.0023, 2)], "$0.0123 + unpriced", "$0.0123 + unpriced"),
    ],
)
def test_sums(parts, exact, rounded):
    total = total_cost(parts)
    assert (dollars(total), dollars(total, rounds=True)) == (exact, rounded)


def test_fees():
    tools = [SEARCH, FOUND, FOUND.but(fee=0.0), FOUND.but(fee=None)]
    assert list(map(fee_of, tools)) == ["", "$0.0100", "no fee", "unpriced"]
