"""`python -m tests.crashes.dying_command N ARGS` runs `perdure ARGS`, and is killed part way.

The kill comes once its Nth write has done all its work, just before that would commit.
"""

import itertools
import os
import runpy
import signal
import sys

from perdure.store import Store

if __name__ == "__main__":
    fatal, writes, transact = int(sys.argv.pop(1)), itertools.count(1), Store._transact

    def dying(store, work, access):
        def work_and_die(tx):
            work(tx)
            os.kill(os.getpid(), signal.SIGKILL)

        is_fatal = access != "read" and next(writes) == fatal
        return transact(store, work_and_die if is_fatal else work, access)

    Store._transact = dying
    runpy.run_module("perdure", run_name="__main__")
