"""Tools that let an agent work on files and run commands. They are guarded, not sandboxed."""

from perdure.tools.base import Tool
from perdure.tools.workspace.editing import edit, write
from perdure.tools.workspace.permissions import ChangeTool, FileTool, SearchTool, ShellTool
from perdure.tools.workspace.reading import read
from perdure.tools.workspace.searching import glob, glob_scope, grep, grep_scope
from perdure.tools.workspace.shell import shell

__all__ = ["workspace_tools"]


def workspace_tools() -> list[Tool]:
    """`read`, `write`, `edit`, `glob`, `grep` and `shell`, for an agent's `working_directories`."""
    return [
        FileTool(read, read_only=True),
        ChangeTool(write),
        ChangeTool(edit),
        SearchTool(glob, glob_scope),
        SearchTool(grep, grep_scope),
        ShellTool(shell),
    ]
