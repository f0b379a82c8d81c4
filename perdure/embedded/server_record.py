"""Where a home's server listens. The record outlives it, so that a restart keeps the ports."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path


@dataclass(frozen=True)
class ServerRecord:
    port: int
    ui_port: int
    pid: int = 0

    @property
    def address(self) -> str:
        return f"127.0.0.1:{self.port}"

    @property
    def ui(self) -> str:
        return f"http://127.0.0.1:{self.ui_port}"


def read_record(home: Path) -> ServerRecord | None:
    try:
        stored = json.loads((home / "server.json").read_text())
        return ServerRecord(int(stored["port"]), int(stored["ui_port"]), int(stored["pid"]))
    except (OSError, ValueError, TypeError, KeyError):
        return None


def write_record(home: Path, record: ServerRecord) -> None:
    draft = home / "server.json.new"
    draft.write_text(json.dumps(asdict(record) | {"address": record.address, "ui": record.ui}))
    draft.replace(home / "server.json")
