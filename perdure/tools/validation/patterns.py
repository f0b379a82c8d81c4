"""Matching the patterns of JSON Schemas within a time limit.

An engine that backtracks holds the GIL until it is done, so on a thread it would still freeze the
worker. A match that is not sure to be quick therefore runs in another process, which can be killed.
Such a process is kept for the next match, and ends with the worker, when its input closes.
"""

import atexit
import json
import os
import selectors
import signal
import subprocess
import sys
from contextlib import suppress
from functools import partial

from perdure.core.errors import PerdureError
from perdure.tools.child_environment import child_environment
from perdure.tools.validation import regex_dialects
from perdure.tools.validation.time_limit import Budget, OutOfTime, checkpoint, with_budget

# Even a linear match holds the GIL, for as long as the text's length times the pattern's.
_LONGEST_TEXT_IN_PROCESS = 10_000
_MOST_IDLE = 2
# A process whose worker was killed is ended only by its own timer, so that is always set.
_LONGEST_MATCH_SECONDS = 3600
_LAUNCHER = """
import runpy, sys
sys.path[:] = sys.argv[2:]
runpy.run_path(sys.argv[1], run_name="__main__")
"""
_idle: list["_MatchingProcess"] = []


def matches(pattern: str, text: str) -> bool:
    """Whether `pattern` is found anywhere in `text`."""
    if not regex_dialects.is_pattern(pattern):
        raise ValueError(f"{pattern!r} is not a regular expression")
    checkpoint()
    if len(text) <= _LONGEST_TEXT_IN_PROCESS and (
        match := regex_dialects.linear_matcher(pattern, text)
    ):
        return bool(match(text))
    return with_budget(partial(_match_elsewhere, pattern, text))


def _match_elsewhere(pattern: str, text: str, budget: Budget) -> bool:
    if budget.is_on_loop or (seconds := budget.left) <= 0:
        raise OutOfTime
    process = _take_idle() or _MatchingProcess()
    try:
        is_found = process.match(pattern, text, min(seconds, _LONGEST_MATCH_SECONDS), budget)
    except BaseException:
        process.close()
        raise
    if len(_idle) < _MOST_IDLE:
        _idle.append(process)
    else:
        process.close()
    return is_found


class _MatchingProcess:
    def __init__(self) -> None:
        python = [sys.executable, "-I", "-S", "-W", "ignore"]
        self._process = subprocess.Popen(
            [*python, "-c", _LAUNCHER, regex_dialects.__file__, *filter(os.path.isabs, sys.path)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=child_environment(),
            start_new_session=True,  # Ctrl-C is for the worker, which may go on for its grace
        )

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def match(self, pattern: str, text: str, seconds: float, budget: Budget) -> bool:
        requests, answers = self._process.stdin, self._process.stdout
        assert requests and answers
        with suppress(BrokenPipeError):  # its exit code says more
            requests.write(json.dumps([pattern, text, seconds]).encode() + b"\n")
            requests.flush()
        with selectors.PollSelector() as selector:
            selector.register(answers, selectors.EVENT_READ)
            while not selector.select(timeout=0.05):
                budget.checkpoint()
        if answer := answers.readline():
            is_found, spent = json.loads(answer)
            budget.spend(spent)
            return bool(is_found)
        if (code := self._process.wait()) == -signal.SIGPROF:
            raise OutOfTime
        raise PerdureError(f"The process that matches patterns ended with code {code}. Call again.")

    def close(self) -> None:
        with suppress(BrokenPipeError), self._process:
            self._process.kill()


def _take_idle() -> _MatchingProcess | None:
    with suppress(IndexError):
        while not (process := _idle.pop()).is_alive:
            process.close()
        return process
    return None


@atexit.register
def _close_idle() -> None:
    while process := _take_idle():
        process.close()


# Two workers that shared a process would read each other's answers.
os.register_at_fork(after_in_child=_idle.clear)
