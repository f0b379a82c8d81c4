"""Perdure as it was first released, from the repository's own history, on today's contestant."""

import sys
from contextlib import AbstractAsyncContextManager
from types import SimpleNamespace

from benchmarks.contestants import Contestant, Seat
from benchmarks.script import expect
from tests.support.releases import export

COMMIT = "687bf67"


def enter(seat: Seat, serve: bool) -> AbstractAsyncContextManager[Contestant]:
    sys.path.insert(0, tree := str(export(COMMIT, seat.database.with_suffix(f".{serve}"))))
    tuning = SimpleNamespace(tune_garbage_collector=lambda: None)  # that release had none
    sys.modules["perdure.cli.process.garbage_collector"] = tuning
    from benchmarks.contestants import perdure

    expect("Whether the old code runs", sys.modules["perdure"].__file__.startswith(tree), True)
    return perdure.enter(seat, serve)
