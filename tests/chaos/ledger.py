"""What really happened, written by workers and users alike to a file outside the store."""

import json
import os
import time
from collections import defaultdict
from pathlib import Path
from types import SimpleNamespace

FOLDER = "CHAOS_FOLDER"


class Ledger:
    def __init__(self, folder=None):
        self.folder = Path(folder or os.environ[FOLDER])
        self._path = self.folder / "ledger.jsonl"
        self._notes, self._position = [], 0
        self._by_kind = defaultdict(list)

    def note(self, kind, **fields):
        """One unbuffered append, so that a note is whole even if SIGKILL comes next."""
        line = json.dumps({"kind": kind, "at": time.time(), "pid": os.getpid()} | fields)
        with self._path.open("ab", buffering=0) as file:
            file.write(f"{line}\n".encode())

    def read(self):
        with self._path.open("a+b") as file:
            file.seek(self._position)
            *lines, _unfinished = file.read().split(b"\n")
        self._position += sum(len(line) + 1 for line in lines)
        for line in lines:
            self._notes.append(note := SimpleNamespace(**json.loads(line)))
            self._by_kind[note.kind].append(note)
        return self._notes

    def find(self, kind, **fields):
        self.read()
        return [note for note in self._by_kind[kind] if vars(note).items() >= fields.items()]
