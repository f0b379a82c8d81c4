"""Every `WorkerProcess` is forked, so this is only another name for it."""

from tests.support.processes import WorkerProcess

ForkedWorker = WorkerProcess
