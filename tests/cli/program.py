"""The real program, as a subprocess: behind pipes, or on a terminal."""

import asyncio
import fcntl
import json
import os
import re
import socket
import struct
import subprocess
import sys
import termios
import threading
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryFile

from perdure.embedded.server_record import ServerRecord, write_record
from tests.support.common import until
from tests.support.forking import Forked, can_fork

APP = str(Path(__file__).with_name("app.py"))
PERDURE = (str(Path(sys.executable).with_name("perdure")),)
_ON_TERMINAL = "import os, sys; os.login_tty(os.dup(0)); os.execv(sys.argv[1], sys.argv[1:])"
_STREAMS = {"stdin", "stdout", "stderr"}
_CONTROL = re.compile(r"\x1b\[[0-9;?]*[ -/]*[@-~]|\r")


def own_home(path):
    """A home whose server will take free ports, not Temporal's usual ones. Returns its settings."""
    path.mkdir()
    with (
        socket.create_server(("127.0.0.1", 0)) as one,
        socket.create_server(("127.0.0.1", 0)) as two,
    ):
        write_record(path, ServerRecord(one.getsockname()[1], two.getsockname()[1]))
    unset = dict.fromkeys(["TEMPORAL_ADDRESS", "PERDURE_STORE", "PERDURE_TASK_QUEUE"])
    return unset | {"PERDURE_HOME": str(path)}


@dataclass
class Ended:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


class Running:
    def __init__(self, process, out, err):
        self.process, self._files = process, (out, err)

    @property
    def out(self):
        return self._read(self._files[0])

    @property
    def err(self):
        return self._read(self._files[1])

    async def ended(self, code=0):
        await until(lambda: self.process.poll() is not None, timeout=120)
        ended = Ended(self.process.returncode, self.out, self.err)
        assert ended.code == code, ended
        assert not re.search("^Traceback", ended.err, re.MULTILINE), ended.err
        return ended

    def _read(self, file):
        return os.pread(file.fileno(), 1 << 26, 0).decode()


class Terminal:
    def __init__(self, process, master):
        self.process, self._master = process, master
        self.raw, self._seen = b"", 0
        self.reader = threading.Thread(target=self._read, daemon=True)
        self.reader.start()

    @property
    def text(self):
        return _CONTROL.sub("", self.raw.decode(errors="replace"))

    async def expect(self, *texts):
        """Wait for each text in turn, past the last that was expected."""
        for text in texts:
            with suppress(AssertionError):
                await until(
                    lambda t=text: t in self.text[self._seen :] or not self.reader.is_alive()
                )
            assert text in self.text[self._seen :], self.text
            self._seen = self.text.index(text, self._seen) + len(text)

    async def answer(self, question, keys):
        await self.expect(question)
        self.press(keys + "\r")

    def press(self, keys):
        os.write(self._master, keys.encode())

    async def ended(self, code=0):
        await until(lambda: self.process.poll() is not None)
        await asyncio.to_thread(self.reader.join, 30)
        assert self.process.returncode == code, self.text
        assert "Traceback" not in self.text, self.text

    def _read(self):
        with suppress(OSError):
            while data := os.read(self._master, 65536):
                self.raw += data


class Program(ExitStack):
    """Forks the program, unless its command, variables or options need a new interpreter."""

    def __init__(self, folder, env):
        super().__init__()
        self.folder, self.env, self.command = folder, env, PERDURE

    async def __call__(self, *arguments, code=0, **options):
        return await self.start(*arguments, **options).ended(code)

    def start(self, *arguments, input="", env=None, **streams):
        stdin, out, err = (self.enter_context(TemporaryFile()) for _ in range(3))  # noqa: SIM115
        os.pwrite(stdin.fileno(), input.encode(), 0)
        streams = {"stdin": stdin, "stdout": out, "stderr": err} | streams
        return Running(self._spawn(arguments, env, **streams), out, err)

    def at_terminal(self, *arguments, env=None, typed_ahead=""):
        master, slave = os.openpty()
        os.write(master, typed_ahead.encode())
        self.callback(os.close, master)
        fcntl.ioctl(slave, termios.TIOCSWINSZ, struct.pack("4H", 30, 100, 0, 0))
        env = {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1", "COLUMNS": None, "LINES": None} | (
            env or {}
        )
        terminal = Terminal(self._spawn(arguments, env, at_terminal=True, stdin=slave), master)
        os.close(slave)
        return terminal

    def _spawn(self, arguments, env, at_terminal=False, **streams):
        env = {k: v for k, v in (os.environ | self.env | (env or {})).items() if v is not None}
        command, options = [*self.command, *arguments], {"cwd": self.folder, "env": env} | streams
        if self.command == PERDURE and can_fork(env) and streams.keys() <= _STREAMS:
            process = Forked(command, at_terminal=at_terminal, **options)
        else:
            launcher = [sys.executable, "-c", _ON_TERMINAL] if at_terminal else []
            process = subprocess.Popen([*launcher, *command], **options)
        self.callback(process.wait)
        self.callback(process.kill)
        return process
