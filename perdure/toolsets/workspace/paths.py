"""Where a path really leads, and whether that is inside the working directories."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from perdure import InputRefused
from perdure.toolsets.workspace.globs import Glob

# Large and generated. A walk enters one only if it starts there or its pattern names it.
SKIPPED = frozenset(
    {".git", ".hg", ".svn", ".perdure"}
    | {".venv", ".tox", ".mypy_cache", "node_modules", "__pycache__"}
)

# Linux opens no longer one, and the time to resolve a path grows with the square of its length.
_LONGEST_PATH = 4096


@dataclass(frozen=True)
class Workspace:
    roots: tuple[Path, ...]

    @property
    def base(self) -> Path:
        if not self.roots:
            raise InputRefused(
                "This agent has no working directory. "
                "Give it one, as in Agent(working_directories=['path/to/project'])."
            )
        return self.roots[0]

    def absolute(self, path: str | Path) -> Path:
        """`path` from the base, with its links and `..` still in place."""
        if len(str(path)) > _LONGEST_PATH:
            raise InputRefused(f"The path is over {_LONGEST_PATH} characters. Give a shorter one.")
        return self.base / os.path.expanduser(path)  # noqa: PTH111 (pathlib raises on `~name`)

    def locate(self, path: str | Path) -> Path:
        """The real place of `path`, which need not exist. Refused if that is outside."""
        real = resolve(self.absolute(path))
        # At a loop of links, realpath gives up and leaves the links after it unresolved.
        if resolve(real) != real:
            raise InputRefused(f"{path} runs through a loop of links. Give a direct path.")
        if not any(real.is_relative_to(root) for root in self.roots):
            raise InputRefused(
                f"{path} leads outside the working directories. "
                f"Use a path inside {' or '.join(map(str, self.roots))}."
            )
        return real

    def label(self, path: Path) -> str:
        """A short name for `path` that the tools accept back."""
        if not path.is_relative_to(self.base):
            return str(path)
        name = str(path.relative_to(self.base))
        return f"./{name}" if name.startswith("~") else name

    def walk(self, top: Path, pattern: Glob) -> Iterator[tuple[Path, Path] | None]:
        """Each matching file under `top` with its real place, in order of name.

        Every other entry yields None, so that the caller can give up on a fruitless walk.
        """
        folders: list[tuple[str, ...]] = [()]
        while folders:
            folder, inner = folders.pop(), []
            for entry in _entries(top.joinpath(*folder)):
                parts = (*folder, entry.name)
                if not entry.is_dir(follow_symlinks=False):
                    yield self._file(entry) if pattern.matches(parts) else None
                    continue
                wanted = entry.name not in SKIPPED or pattern.names(entry.name)
                if wanted and pattern.may_match_under(parts):
                    inner.append(parts)
                yield None
            folders += reversed(inner)

    def _file(self, entry: os.DirEntry[str]) -> tuple[Path, Path] | None:
        path = Path(entry.path)
        try:
            real = self.locate(path) if entry.is_symlink() else path
            return (path, real) if entry.is_file() else None
        except (InputRefused, OSError):
            return None


def resolve(path: Path) -> Path:
    return Path(os.path.realpath(path))  # Path.resolve raises on a loop before Python 3.13


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            return sorted(entries, key=lambda entry: entry.name)
    except OSError:  # unreadable, or gone since it was listed
        return []
