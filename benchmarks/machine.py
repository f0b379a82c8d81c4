"""The hardware and the versions that a run's figures belong to."""

import os
import platform
import re
import statistics
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import psutil
from temporalio.api.workflowservice.v1 import GetSystemInfoRequest
from temporalio.client import Client

from benchmarks.report import Section, number
from benchmarks.script import now
from benchmarks.stage import Stage

_PACKAGES = (
    "perdure",
    "temporalio",
    "openai",
    "openai-agents",
    "temporalio-openai-agents",
    "pydantic-ai-slim",
    "langgraph",
    "langgraph-checkpoint-sqlite",
    "langchain",
    "langchain-openai",
)


async def describe(stage: Stage) -> Section:
    service = (await Client.connect(stage.temporal)).workflow_service
    server = await service.get_system_info(GetSystemInfoRequest())
    rows = [
        ("Part", "Details"),
        ("Processor", f"{_processor()}, {os.cpu_count()} logical cores"),
        ("Memory", f"{psutil.virtual_memory().total / 2**30:.1f} GiB"),
        ("Disk", f"{number(_sync_time(stage.home))} ms to write and sync 4 KiB"),
        ("Load at the start", f"{os.getloadavg()[0]:.2f}"),
        ("System", f"{platform.system()} {platform.machine()}, Python {platform.python_version()}"),
        ("Temporal server", server.server_version),
        ("Packages", ", ".join(_versions())),
    ]
    return Section("Machine", rows)


def _processor() -> str:
    with suppress(OSError):
        if model := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()):
            return model[1]
    return platform.processor() or platform.machine()


def _sync_time(directory: Path) -> float:
    """Durability costs what the disk makes it cost, and in a RAM disk nothing."""
    times = []
    with (directory / "probe").open("wb", buffering=0) as file:
        for _ in range(21):
            began = now()
            file.write(bytes(4096))
            os.fsync(file.fileno())
            times.append(now() - began)
    return statistics.median(times)


def _versions() -> list[str]:
    found = []
    for package in _PACKAGES:
        with suppress(PackageNotFoundError):
            found.append(f"{package} {version(package)}")
    return found
