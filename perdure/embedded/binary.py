"""Finding the `temporal` program, and installing it if need be."""

import asyncio
import os
import shutil
import sys
from pathlib import Path

from filelock import AsyncFileLock
from platformdirs import user_cache_path

from perdure.core.errors import ServerUnavailable
from perdure.observability.log import log
from perdure.observability.redaction import describe

_PACKAGE = "temporalio-cli>=1.7,<2"
_INSTALL_SECONDS = 600


async def temporal_binary() -> Path:
    if given := os.environ.get("PERDURE_TEMPORAL_BIN"):
        if found := shutil.which(given):
            return Path(found).absolute()
        raise ServerUnavailable(
            f"PERDURE_TEMPORAL_BIN is {given!r}, which is not a program. Correct it, or unset it."
        )
    cache = user_cache_path("perdure")
    if found := shutil.which("temporal") or _cached(cache):
        return Path(found).absolute()
    try:
        cache.mkdir(parents=True, exist_ok=True)
        async with asyncio.timeout(_INSTALL_SECONDS), AsyncFileLock(cache / "install.lock"):
            if not _cached(cache):
                await _install(cache)
        return Path(_cached(cache) or "")
    except Exception as error:
        raise ServerUnavailable(
            f"Cannot install the Temporal server ({describe(error)}). Check the network, or "
            "install the Temporal CLI yourself and put it on PATH or in PERDURE_TEMPORAL_BIN."
        ) from None


def _cached(cache: Path) -> str | None:
    return shutil.which("temporal", path=cache / "bin")


async def _install(cache: Path) -> None:
    import rattler
    from rattler.exceptions import SolverError

    log().warning(f"Installing the Temporal server in {cache}. This happens once.")
    draft = cache / "installing"
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir()
    try:
        packages = rattler.VirtualPackage.detect()
        records = await rattler.solve(["conda-forge"], [_PACKAGE], virtual_packages=packages)
        await rattler.install(records, draft, show_progress=False)
    except SolverError:  # conda-forge has no build for this platform
        from temporalio.testing import WorkflowEnvironment

        async with await WorkflowEnvironment.start_local(download_dest_dir=str(draft)):
            pass
    program = max((p for p in draft.rglob("temporal*") if p.is_file()), key=os.path.getsize)
    (cache / "bin").mkdir(exist_ok=True)
    program.replace(cache / "bin" / ("temporal.exe" if sys.platform == "win32" else "temporal"))
    shutil.rmtree(draft)
