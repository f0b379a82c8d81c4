"""How often a workflow looks at something that cannot signal it."""

from collections.abc import Iterator

_LONGEST_NAP = 60


def naps() -> Iterator[int]:
    """The seconds between looks at something that may not change for months."""
    nap = 1
    while True:
        yield nap
        nap = min(nap * 2, _LONGEST_NAP)
