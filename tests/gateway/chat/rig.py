"""A gateway, a worker and Node, each a process of its own, and the chat windows in that Node."""

import json
import os
import socket
import subprocess
import time
import uuid

from tests.support import node
from tests.support.common import until
from tests.support.forking import start_python
from tests.support.processes import ROOT, _free_ports

APP = "tests.gateway.chat.app"


class GatewayProcess:
    """`perdure serve`, which comes back on the same port."""

    def __init__(self, env):
        self._env, (self._port,), self._process = env, _free_ports(1), None
        self.url = f"http://127.0.0.1:{self._port}"

    async def start(self):
        if self._process is None:
            arguments = ["-m", "perdure", "serve", "--port", str(self._port)]
            env = os.environ | self._env
            self._process = start_python(arguments, cwd=ROOT, env=env, stdin=subprocess.DEVNULL)
            await until(self._is_listening)

    def kill(self):
        if self._process:
            self._process.kill()
            self._process.wait()
            self._process = None

    def _is_listening(self):
        assert self._process.poll() is None, "the gateway exited as it started"
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self._port)) == 0


class Driver:
    """node/driver.js, which answers each command at once."""

    def __enter__(self):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "encoding": "utf-8"}
        command = ["node", node.FOLDER / "driver.js"]
        self._process = subprocess.Popen(command, env=node.environment(), **pipes)
        return self

    def __exit__(self, *exception):
        self._process.communicate()

    def ask(self, window, method, *args):
        command = {"window": window, "method": method, "args": args}
        print(json.dumps(command), file=self._process.stdin, flush=True)
        answer = json.loads(self._process.stdout.readline())
        assert "error" not in answer, answer["error"]
        assert not answer["warnings"]
        return answer.get("value")


class Window:
    """A stock client. Its other methods are those of the windows in node/, in snake case."""

    def __init__(self, driver, client, **options):
        self._driver, self._client, self._options = driver, client, options
        self._id = uuid.uuid4().hex
        driver.ask(self._id, "open", client, options)

    def __getattr__(self, name):
        first, *others = name.split("_")
        method = first + "".join(map(str.title, others))
        return lambda *args: self._driver.ask(self._id, method, *args)

    def another(self, **options):
        """An empty window on the same chat."""
        return Window(self._driver, self._client, **self._options | options)

    def reloaded(self, *options):
        (window := self.another()).load(*options)
        return window

    async def settled(self, *, fails=False):
        """What it shows once no request is under way."""
        view = await self._view_when(lambda view: not view["busy"])
        assert bool(view["error"]) == fails, view
        return view

    async def showing(self, **wanted):
        """What it shows once that has these fields, with a response still open."""
        view = await self._view_when(lambda v: wanted.items() <= v.items() or not v["busy"])
        assert view == view | wanted | {"busy": True}
        return view

    async def _view_when(self, condition):
        deadline = time.monotonic() + 40

        def look():
            view = self.view()
            assert time.monotonic() < deadline, view
            return view if condition(view) else None

        return await until(look)
