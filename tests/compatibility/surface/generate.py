"""Lists a release's surface: `python -m tests.compatibility.surface.generate COMMIT`."""

import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.support.releases import LISTINGS, export, importing_from

_SETTINGS = ("TEMPORAL_", "OTEL_", "PERDURE_STORE", "PERDURE_HOME", "PERDURE_TASK", "PERDURE_MAX")
_HEADER = """\
# The public surface of the release {commit}. Never edit or remove this file.
# tests/compatibility/surface/generate.py wrote it, and listing.py there explains it.
"""


def listing_of(tree):
    """The text of the listing for the package in `tree`, made with a server and a store apart."""
    inherited = {key: value for key, value in os.environ.items() if not key.startswith(_SETTINGS)}
    with TemporaryDirectory() as folder:
        output = Path(folder, "listing.txt")
        described = subprocess.run(
            [sys.executable, "-m", "tests.compatibility.surface.describe", tree, output],
            cwd=folder,
            env=inherited | importing_from(tree) | {"TEMPORAL_CONFIG_FILE": f"{folder}/none.toml"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=150,
        )
        assert not described.returncode, f"Cannot list {tree}:\n{described.stderr[-4000:]}"
        return output.read_text()


if __name__ == "__main__":
    [commit] = sys.argv[1:]
    with TemporaryDirectory() as scratch:
        text = _HEADER.format(commit=commit) + listing_of(export(commit, scratch))
    with (LISTINGS / f"{commit}.txt").open("x") as listing:
        listing.write(text)
