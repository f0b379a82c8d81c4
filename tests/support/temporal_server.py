"""A Temporal server for one test, which may configure, freeze or kill it."""

import os
import signal
import socket
import subprocess
from contextlib import suppress

from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest
from temporalio.client import Client
from temporalio.service import RPCError

from perdure.embedded.binary import temporal_binary
from tests.support.common import until


class TemporalServer:
    def __init__(self, *dynamic_config):
        self.options = [f"--dynamic-config-value={setting}" for setting in dynamic_config]

    async def __aenter__(self):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        self.address = f"127.0.0.1:{port}"
        command = [await temporal_binary(), "server", "start-dev", "--headless", "--ip=127.0.0.1"]
        self.process = subprocess.Popen(
            [*command, f"--port={port}", "--log-level=error", *self.options],
            env=os.environ | {"TEMPORAL_VERSION_CHECK_DISABLED": "1"},
            stdout=subprocess.DEVNULL,
        )
        try:
            await until(self._is_ready)
        except BaseException:
            self.kill()
            raise
        return self

    async def __aexit__(self, *exception):
        self.kill()

    async def connect(self, **options):
        return await Client.connect(self.address, **options)

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)

    def kill(self):
        self.process.kill()
        self.process.wait()

    async def _is_ready(self):
        assert self.process.poll() is None, "the server exited"
        with suppress(RuntimeError, RPCError):
            service = (await self.connect()).workflow_service
            return await service.describe_namespace(DescribeNamespaceRequest(namespace="default"))
        return None
