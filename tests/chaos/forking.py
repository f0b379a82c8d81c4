"""Workers that are forked from a process with everything imported, and so start in a moment."""

import multiprocessing
import os
import sys
import threading

from tests.support.processes import WorkerProcess, serve

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    [
        "perdure.worker",
        "perdure.embedded.server",
        "perdure.tools.functions.function_tool",
        "psycopg",
        "pytest",
        "tests.chaos.preloaded",
    ]
)


class ForkedWorker(WorkerProcess):
    def _spawn(self, env):
        process = _Process(target=_serve, args=(self.app, self.options, env, self._log))
        process.start()
        return process


class _Process(_CONTEXT.Process):
    """With the two methods of `Popen` that a `WorkerProcess` uses."""

    def poll(self):
        return self.exitcode

    def wait(self):
        self.join()


def _serve(app, options, env, log):
    os.environ.clear()
    os.environ.update(env)
    output = os.open(log, os.O_WRONLY | os.O_APPEND)
    for stream in (sys.stdout, sys.stderr):
        os.dup2(output, stream.fileno())
    threading.Thread(target=_leave_with_the_tests, daemon=True).start()
    serve(app, options)


def _leave_with_the_tests():
    multiprocessing.parent_process().join()
    os._exit(1)
