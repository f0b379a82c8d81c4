"""Node with the tests' packages: the system's build, or else conda-forge's.

Run as a module, this runs one of the packages' programs: `python -m tests.support.node oxlint`.
"""

import asyncio
import os
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from filelock import FileLock

FOLDER = Path(__file__).parents[1] / "gateway/chat/node"
_OLDEST = (20, 19)
_PREFIX = Path(tempfile.gettempdir(), f"perdure-node-{os.getuid()}")


def environment():
    """One whose PATH has `node` and the packages' programs. Whatever is missing is installed."""
    with FileLock(f"{_PREFIX}.lock"):
        folders = [FOLDER / "node_modules/.bin", _programs(), os.environ["PATH"]]
        env = os.environ | {"PATH": os.pathsep.join(map(str, folders))}
        wanted, installed = FOLDER / "package.json", FOLDER / "node_modules/.installed"
        if not installed.exists() or installed.read_bytes() != wanted.read_bytes():
            options = ["--no-package-lock", "--ignore-scripts", "--no-audit", "--no-fund"]
            done = subprocess.run(
                ["npm", "install", *options], cwd=FOLDER, env=env, capture_output=True, text=True
            )
            assert done.returncode == 0, done.stdout + done.stderr
            shutil.copy(wanted, installed)
    return env


def _programs():
    if (node := shutil.which("node")) and shutil.which("npm"):
        version = subprocess.check_output([node, "--version"], text=True).lstrip("v").split(".")
        if (int(version[0]), int(version[1])) >= _OLDEST:
            return Path(node).parent
    if not (_PREFIX / "installed").exists():
        with ThreadPoolExecutor(1) as thread:
            thread.submit(asyncio.run, _install()).result()
        (_PREFIX / "installed").touch()
    return _PREFIX / "bin"


async def _install():
    import rattler

    packages = rattler.VirtualPackage.detect()
    records = await rattler.solve(["conda-forge"], ["nodejs>=22.12"], virtual_packages=packages)
    await rattler.install(records, _PREFIX, show_progress=False)


if __name__ == "__main__":
    sys.exit(subprocess.run(sys.argv[1:], env=environment()).returncode)
