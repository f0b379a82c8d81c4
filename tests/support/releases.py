"""Running the code of an earlier release, which comes from the repository's own history."""

import io
import os
import subprocess
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
LISTINGS = ROOT / "tests/compatibility/releases"
RELEASES = ("687bf67", "7ed4647")


def export(commit, folder):
    """Write the package as it was at `commit` into `folder`, and return that."""
    command = ["git", "-C", ROOT, "archive", "--format=zip", commit, "perdure"]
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
