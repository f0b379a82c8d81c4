"""Writes the listing of whichever Perdure it imports. `generate.py` runs it in a process.

It runs on every release, so it and all that it imports use only the released public API.
"""

import signal
import sys
from pathlib import Path

from anyio.from_thread import start_blocking_portal

import perdure
from tests.compatibility.surface import command_line, environment, python_api, temporal_contract
from tests.compatibility.surface.app import AGENTS
from tests.compatibility.surface.listing import dumps


def describe():
    listing = dict(python_api.describe())
    # The server and the worker have a thread, because the command line needs the main one.
    with (
        environment.watching() as variables,
        start_blocking_portal() as thread,
        thread.wrap_async_context_manager(perdure.local(*AGENTS, grace=0)) as client,
    ):
        listing.update(thread.call(temporal_contract.describe, client))
        listing.update(command_line.describe())
    return listing | {f"variable {name}": [] for name in sorted(variables)}


if __name__ == "__main__":
    tree, output = map(Path, sys.argv[1:])
    assert Path(perdure.__file__).is_relative_to(tree), f"{perdure.__file__} is not in {tree}."
    # A shell's background job starts out ignoring Ctrl-C.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    output.write_text(dumps(describe()))
