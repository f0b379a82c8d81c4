"""Which paths a rule covers. An allow rule is read narrowly, a deny or ask rule broadly."""

import os
import unicodedata
from collections.abc import Callable, Iterator
from itertools import takewhile
from pathlib import Path

from perdure.core.permissions import PermissionRule
from perdure.tools.workspace.globs import Glob, escape, expand, is_literal
from perdure.tools.workspace.paths import Workspace, resolve

Covers = Callable[[Path, Path], bool]
"""Judges a path as it was spelled, together with its real place."""


def coverage(rule: PermissionRule, workspace: Workspace) -> Covers:
    patterns = [os.path.expanduser(text) for text in expand(rule.rule_content or "")]  # noqa: PTH111
    if rule.behavior == "allow":
        narrow = Glob(*(_anchor(workspace.base, pattern) for pattern in patterns))
        return lambda spelled, real: narrow.matches(real.parts)
    broad = Glob(
        *(
            _fold(f"{form}/**")
            for root in workspace.roots
            for pattern in patterns
            for form in _forms(root, pattern)
        )
    )
    return lambda spelled, real: any(
        broad.matches(Path(_fold(os.path.normpath(path))).parts) for path in {spelled, real}
    )


def _anchor(root: Path, pattern: str) -> str:
    """As in .gitignore, a bare name counts at any depth and a final slash means a folder."""
    depth = "" if "/" in pattern.rstrip("/") else "**"
    contents = "**" if pattern.endswith("/") else ""
    return os.path.normpath(Path(escape(root), depth, pattern, contents))


def _forms(root: Path, pattern: str) -> Iterator[str]:
    yield _anchor(root, pattern)
    # What the rule names may itself be a link, and then its target needs the same protection.
    parts = Path(pattern).parts
    fixed = list(takewhile(is_literal, parts))
    yield str(Path(escape(resolve(root.joinpath(*fixed))), *parts[len(fixed) :]))


def _fold(text: str) -> str:
    """Some file systems ignore case and the way in which an accent is encoded."""
    return unicodedata.normalize("NFC", text).casefold()
