"""Workers and servers in processes of their own, for tests to kill, freeze and restart.

`with` only cleans up, and `async with` also starts. Run as a module, this is the worker.
"""

import asyncio
import ctypes
import importlib
import json
import logging
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import AsyncExitStack, suppress
from pathlib import Path

import structlog

from perdure import Agent, Client, Worker
from perdure.embedded.server import embedded_server, is_running
from perdure.embedded.server_record import ServerRecord, read_record, write_record
from tests.support.forking import start_python

ROOT = Path(__file__).parents[2]
_IS_UP = "worker started"
_START_SECONDS = 90
_PR_SET_PDEATHSIG = 1


class WorkerProcess:
    """Serves the agents of the module `app`. The options are `Worker`'s, and must be JSON.

    If the module has a function `set_up`, each new process calls it first.
    """

    def __init__(self, app, env, **worker_options):
        self.app, self.env, self.options = app, dict(env), worker_options
        self._process = None
        handle, name = tempfile.mkstemp(prefix="perdure-worker-", suffix=".log")
        os.close(handle)
        self._log = Path(name)

    def __enter__(self):
        return self

    def __exit__(self, kind, *_):
        self.kill()
        if kind:
            print(f"The end of a worker's log:\n{self.log[-4000:]}")
        self._log.unlink()

    async def __aenter__(self):
        try:
            return await self.start()
        except BaseException as error:
            self.__exit__(type(error))
            raise

    async def __aexit__(self, *exception):
        self.__exit__(*exception)

    @property
    def pid(self):
        return self._process.pid

    @property
    def log(self):
        """The output so far, of all its lives."""
        return self._log.read_text(errors="replace")

    @property
    def is_alive(self):
        return self._process is not None and self._process.poll() is None

    async def start(self):
        """Return once the worker is up. Does nothing if it runs already."""
        if self.is_alive:
            return self
        earlier, deadline = self._log.stat().st_size, time.monotonic() + _START_SECONDS
        self._process = self._spawn(os.environ | self.env)
        with self._log.open("rb") as log:
            while True:
                was_alive = self.is_alive
                log.seek(earlier)
                if _IS_UP.encode() in log.read():
                    return self
                assert was_alive, f"the worker exited as it started:\n{self.log[-4000:]}"
                assert time.monotonic() < deadline, f"the worker is not up:\n{self.log[-4000:]}"
                await asyncio.sleep(0.02)

    async def exited(self, timeout=60):
        """Wait for the end, and return the exit code, which is negative for a signal."""
        async with asyncio.timeout(timeout):
            while self.is_alive:
                await asyncio.sleep(0.02)
        return self._process.poll()

    def kill(self):
        if self.is_alive:
            self._signal(signal.SIGKILL)
            self._process.wait()

    def terminate(self):
        """Send SIGTERM, and do not wait: `exited` does."""
        self._signal(signal.SIGTERM)

    def freeze(self):
        self._signal(signal.SIGSTOP)

    def thaw(self):
        self._signal(signal.SIGCONT)

    def _signal(self, number):
        if self.is_alive:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def _spawn(self, env):
        arguments = ["-m", __spec__.name, self.app, json.dumps(self.options)]
        env = env | {"PYTHONUNBUFFERED": "1"}
        with self._log.open("ab") as log:
            return start_python(
                arguments, cwd=ROOT, env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )


class ServerProcess:
    """The embedded server of a home, which comes back on the same port and file."""

    def __init__(self, home):
        self.home = Path(home)
        self.home.mkdir(parents=True, exist_ok=True)
        if read_record(self.home) is None:
            write_record(self.home, ServerRecord(*_free_ports(2)))
        self.address = read_record(self.home).address
        self._lease = AsyncExitStack()
        self._pid = None

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.kill()

    async def __aenter__(self):
        return await self.start()

    async def __aexit__(self, *exception):
        self.kill()
        await self._lease.aclose()

    async def start(self):
        """Return once the server answers. Does nothing if it runs already."""
        if self._pid is None:
            await self._lease.aclose()
            record = await self._lease.enter_async_context(embedded_server(self.home))
            self._pid = record.pid
            assert record.address == self.address, "another program took the server's port"
        return self

    def kill(self):
        pid, self._pid = self._pid, None
        if pid and is_running(self.home):
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
            deadline = time.monotonic() + _START_SECONDS
            while is_running(self.home):
                assert time.monotonic() < deadline, "the server outlived SIGKILL"
                time.sleep(0.01)


def _free_ports(count):
    """Below the range of outgoing connections, which could take one while its server is down."""
    ports = []
    for port in range(first := 20_000 + int.from_bytes(os.urandom(2)) % 12_000, first + 500):
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("127.0.0.1", port))
            ports.append(port)
        if len(ports) == count:
            break
    return ports


def serve(app, options):
    """Be the worker, until told to stop."""
    if sys.platform == "linux":  # even if the tests are killed, leave nothing behind
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    logging.basicConfig(level=logging.WARNING)
    structlog.configure(
        processors=[
            structlog.contextvars.merge_contextvars,
            structlog.processors.TimeStamper("%H:%M:%S.%f"),
            structlog.processors.KeyValueRenderer(key_order=["timestamp", "event"]),
        ]
    )
    module = importlib.import_module(app)
    if hasattr(module, "set_up"):
        module.set_up()
    agents = [value for value in vars(module).values() if isinstance(value, Agent)]

    async def run():
        async with await Client.connect() as client:
            await Worker(client, agents, **options).run()

    asyncio.run(run())


if __name__ == "__main__":
    serve(sys.argv[1], json.loads(sys.argv[2]))
