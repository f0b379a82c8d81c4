"""Running workflow code on the event loop."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any


class OnTheLoop(ThreadPoolExecutor):
    """An executor for workflow tasks that spares each of them the hop to a thread and back.

    The SDK uses threads to catch workflow code that blocks. Perdure's runs no user code.
    """

    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        loop = asyncio.get_running_loop()
        future: Future[Any] = Future()

        def run() -> None:
            if not future.set_running_or_notify_cancel():
                return
            try:
                future.set_result(function(*args, **kwargs))
            except BaseException as error:
                future.set_exception(error)
            finally:
                asyncio._set_running_loop(loop)  # a workflow puts its own there, and then none

        loop.call_soon(run)  # outside any task, since a workflow steps tasks of its own
        return future
