"""The `glob` and `grep` tools."""

import asyncio
import json
import signal
import sys
import time
from collections import defaultdict
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, suppress
from itertools import islice
from pathlib import Path
from subprocess import PIPE

import webencodings

import perdure
from perdure import InputRefused, Json, PerdureError, ToolContext, ToolError
from perdure.extending import scrub
from perdure.toolsets.workspace import text_files
from perdure.toolsets.workspace.child_environment import child_environment
from perdure.toolsets.workspace.globs import Glob, expand
from perdure.toolsets.workspace.paths import Workspace

SEARCH_SECONDS = 30
_MOST_FILES = 500
_MOST_MATCHES = 200
_NAMED_FILES = 10
_PATTERN_CHARACTERS = 1000
# The search starts without `site`, which is slow, so it is told where its two packages are.
_PACKAGE_FOLDERS = [str(Path(package.__path__[0]).parent) for package in (perdure, webencodings)]
_LAUNCHER = """
import runpy, sys
sys.path += sys.argv[2:]
runpy.run_path(sys.argv[1], run_name="__main__")
"""


def glob(ctx: ToolContext, pattern: str, path: str = ".") -> str:
    """List files by name. Folders such as .git and node_modules are left out unless named.

    Args:
        pattern: Such as `*.md`, `src/**/*.{ts,tsx}` or, for everything, `**`.
        path: The folder that the pattern starts from.
    """
    workspace = Workspace(ctx.working_directories)
    if not (top := workspace.locate(path)).is_dir():
        raise InputRefused(f"{path} is not a folder. Give one, or leave path out.")
    files = islice(_files(ctx, top, _scope(pattern)), _MOST_FILES + 1)
    rows = [workspace.label(file) for file, _ in files]
    if len(rows) > _MOST_FILES:
        rows[-1] = f"[Cut at {_MOST_FILES} files. Narrow the pattern or the path.]"
    return scrub("\n".join(rows)) or "[No file matches.]"


async def grep(
    ctx: ToolContext, pattern: str, path: str = ".", glob: str = "*", ignore_case: bool = False
) -> str:
    """Search text files, and list the matching lines as file:line:text.

    Folders such as .git and node_modules are left out unless named.

    Args:
        pattern: A Python regular expression, tried on each line.
        path: The file or folder to search.
        glob: Search only such files, as in `*.py` or `src/**/*.ts`.
        ignore_case: Whether capitals and small letters count as the same.
    """
    workspace = Workspace(ctx.working_directories)
    files = await asyncio.to_thread(_candidates, ctx, path, grep_scope({"glob": glob}))
    job = {"pattern": pattern, "ignore_case": ignore_case, "paths": [str(r) for _, r in files]}
    rows: list[str] = []
    gaps: defaultdict[str, dict[str, None]] = defaultdict(dict)
    async with aclosing(_matches(job)) as matches:
        async for index, number, text in matches:
            name = workspace.label(files[index][0])
            if number is None:
                gaps[text][name] = None
            elif len(rows) < _MOST_MATCHES:
                rows.append(f"{name}:{number}:{text}")
            else:
                rows.append(f"[Cut at {_MOST_MATCHES} lines. Narrow the pattern, path or glob.]")
                break
    rows = rows or ["[No line matches.]"]
    rows += (f"[{gap}: {_some_of(list(names))}]" for gap, names in gaps.items())
    return scrub("\n".join(rows))


def _some_of(names: list[str]) -> str:
    rest = len(names) - _NAMED_FILES
    return ", ".join(names[:_NAMED_FILES]) + f", and {rest} more" * (rest > 0)


def glob_scope(input: Json) -> Glob:
    return _scope(input["pattern"])


def grep_scope(input: Json) -> Glob:
    pattern = input.get("glob") or "*"
    return _scope(pattern if "/" in pattern else f"**/{pattern}")


def _scope(pattern: str) -> Glob:
    if len(pattern) > _PATTERN_CHARACTERS:
        raise InputRefused(f"The pattern is over {_PATTERN_CHARACTERS} characters. Shorten it.")
    if any(one.startswith("/") or ".." in one.split("/") for one in expand(pattern)):
        raise InputRefused(f"The pattern {pattern} leaves its folder. Give the folder as path.")
    return Glob(pattern)


def _candidates(ctx: ToolContext, path: str, scope: Glob) -> list[tuple[Path, Path]]:
    top = Workspace(ctx.working_directories).locate(path)
    if top.is_dir():
        return list(_files(ctx, top, scope))
    text_files.require_regular(top, top.lstat())
    return [(top, top)]


def _files(ctx: ToolContext, top: Path, scope: Glob) -> Iterator[tuple[Path, Path]]:
    deadline = time.monotonic() + SEARCH_SECONDS
    for found in Workspace(ctx.working_directories).walk(top, scope):
        if ctx.cancelled or time.monotonic() > deadline:
            raise ToolError(f"Listing {top} was stopped before its end. Narrow the path.")
        if found:
            yield found


async def _matches(job: Json) -> AsyncGenerator[tuple[int, int | None, str]]:
    python = [sys.executable, "-I", "-S", "-W", "ignore"]
    command = [*python, "-c", _LAUNCHER, text_files.__file__, *_PACKAGE_FOLDERS]
    search = await asyncio.create_subprocess_exec(
        *command, stdin=PIPE, stdout=PIPE, stderr=PIPE, env=child_environment()
    )
    assert search.stdin and search.stdout and search.stderr
    try:
        search.stdin.write(json.dumps(job | {"seconds": SEARCH_SECONDS}).encode())
        search.stdin.close()
        async for row in search.stdout:
            yield json.loads(row)
        if await search.wait() == -signal.SIGALRM:
            raise ToolError(
                f"The search was stopped after {SEARCH_SECONDS} s. "
                "Simplify the pattern, or narrow the path or glob."
            )
        if search.returncode:
            complaint = (await search.stderr.read()).decode(errors="replace").strip()
            if search.returncode == text_files.BAD_PATTERN:
                raise ToolError(complaint)
            raise PerdureError(complaint or f"The search ended with code {search.returncode}.")
    finally:
        with suppress(ProcessLookupError):
            search.kill()
        await search.stdout.read()  # the process is not reaped while its pipe is full
        await search.wait()
