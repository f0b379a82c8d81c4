"""How long a fresh process takes to import Perdure, the interpreter's own start included."""

import subprocess
import sys
from pathlib import Path
from statistics import median

from benchmarks.options import Options
from benchmarks.processes import ChildFailed
from benchmarks.report import Section, Target, summary
from benchmarks.script import now
from benchmarks.stage import Stage

_PROGRAMS = ("pass", "import perdure", "from perdure import Agent, tool")
_COMMANDS = {
    **{program: [sys.executable, "-c", program] for program in _PROGRAMS},
    "perdure --help": [str(Path(sys.executable).with_name("perdure")), "--help"],
}
_LIMITS = {"import perdure": 500, "perdure --help": 300}


async def measure(stage: Stage, options: Options) -> Section:
    for name in _COMMANDS:  # writes the bytecode, and fills the file cache
        _time(name, stage.home)
    times: dict[str, list[float]] = {name: [] for name in _COMMANDS}
    for _ in range(options.rounds):
        for name, own in times.items():
            own.append(_time(name, stage.home))
    return Section(
        "Startup",
        [("A fresh process", "ms"), *((f"`{name}`", summary(own)) for name, own in times.items())],
        targets=[
            Target.judge(f"`{name}`, ms", median(times[name]), "<", limit)
            for name, limit in _LIMITS.items()
        ],
        samples=times,
    )


def _time(name: str, directory: Path) -> float:
    began = now()
    try:
        subprocess.run(_COMMANDS[name], cwd=directory, capture_output=True, check=True, timeout=30)
    except subprocess.CalledProcessError as error:
        raise ChildFailed(f"`{name}` failed. {error.stderr.decode()}") from None
    except (OSError, subprocess.TimeoutExpired) as error:
        raise ChildFailed(f"`{name}` failed. {error}") from None
    return now() - began
