"""Running the code of an earlier release, which comes from the repository's own history."""

import io
import os
import subprocess
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
RELEASES = ["687bf67", "7ed4647"]
"""The commits of the releases whose open replies today's code must finish."""


def export(commit, folder, *other_paths):
    """Write the package and `other_paths`, as they were at `commit`, into `folder`. Return it."""
    command = ["git", "-C", ROOT, "archive", "--format=zip", commit, "perdure", *other_paths]
    archive = subprocess.run(command, capture_output=True)
    if archive.returncode:
        raise LookupError(
            f"Cannot read the release {commit}: {archive.stderr.decode().strip()}. Use a git "
            "clone with the whole history. In a shallow one, run `git fetch --unshallow`."
        )
    zipfile.ZipFile(io.BytesIO(archive.stdout)).extractall(folder)
    return folder


def importing_from(tree):
    """The variables that make a process import `perdure` from `tree`, and today's `tests`."""
    # Without the second, `python -m` would look in the working directory first.
    return {"PYTHONPATH": f"{tree}{os.pathsep}{ROOT}", "PYTHONSAFEPATH": "1"}
