"""A `Client` on an event loop of its own, which other threads give work to."""

import asyncio
import os
import threading
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import CancelledError, Future
from contextlib import suppress
from typing import Generic, Self, TypeVar

from perdure.client.client import Client
from perdure.store.engine.database import client_closed
from perdure.temporal.errors import forked

T = TypeVar("T")
_open: set["ClientThread"] = set()


class ClientThread:
    """Nothing is started or connected before the first work, so until then it may be forked."""

    def __init__(self, connect: Callable[[], Awaitable[Client]]) -> None:
        self._connect = connect
        self._client: Client | None = None
        self._connecting = asyncio.Lock()
        self._stopped: Future[None] = Future()
        self._running: tuple[asyncio.AbstractEventLoop, threading.Thread] | None = None
        self._pid: int | None = None
        # Reentrant, since a signal handler or the garbage collector may stop it at any moment.
        self._lock = threading.RLock()

    @property
    def is_inherited(self) -> bool:
        """Whether the thread began before a fork, which copies no threads or connections."""
        return self._pid not in (None, os.getpid())

    def run(self, work: Callable[[Client], Awaitable[T]]) -> T:
        future = self._submit(work)
        try:
            return future.result()
        except CancelledError:
            raise client_closed() from None
        finally:
            future.cancel()  # it is still running only after Ctrl-C

    def _submit(self, work: Callable[[Client], Awaitable[T]]) -> Future[T]:
        self.check_usable()
        # Under the lock, work reaches the loop before the order to stop, which then cancels it.
        with self._lock:
            self.check_usable()
            loop, _ = self._running = self._running or self._start()
            return asyncio.run_coroutine_threadsafe(self._with_client(work), loop)

    def check_usable(self) -> None:
        if self.is_inherited:
            raise forked()
        if self._stopped.done():
            raise client_closed()

    def stop(self) -> None:
        """Have the client close, without waiting for that."""
        if not self.is_inherited:
            with self._lock:
                if not self._stopped.done():
                    self._stopped.set_result(None)

    def close(self) -> None:
        self.stop()
        if self._running and not self.is_inherited:
            self._running[1].join()

    def _start(self) -> tuple[asyncio.AbstractEventLoop, threading.Thread]:
        # SQLite would take the parent's file locks for this process's own, and write without any.
        if any(other.is_inherited for other in list(_open)):
            raise forked()
        _open.add(self)
        self._pid, loop = os.getpid(), asyncio.new_event_loop()

        def run() -> None:
            with asyncio.Runner(loop_factory=lambda: loop) as runner:
                runner.run(self._serve())
            _open.discard(self)

        # A daemon, so that a program which never closes its client can exit.
        thread = threading.Thread(target=run, name="perdure-client", daemon=True)
        thread.start()
        return loop, thread

    async def _serve(self) -> None:
        await asyncio.wrap_future(self._stopped)
        under_way = asyncio.all_tasks() - {asyncio.current_task()}
        for task in under_way:
            task.cancel()
        await asyncio.gather(*under_way, return_exceptions=True)
        # Closing takes a thread, and Python gives out none once it has begun to exit.
        if self._client and threading.main_thread().is_alive():
            await self._client.close()

    async def _with_client(self, work: Callable[[Client], Awaitable[T]]) -> T:
        async with self._connecting:
            self._client = self._client or await self._connect()
        return await work(self._client)


class SyncIterator(Generic[T]):
    """An ordinary iterator over live items. After Ctrl-C it can go on, and has lost none."""

    def __init__(self, items: AsyncIterator[T], thread: ClientThread, owner: object) -> None:
        self._items: AsyncIterator[T] | None = items
        self._thread = thread
        self._owner = owner  # which closes the thread once nothing refers to it
        self._next: asyncio.Future[T | None] | None = None
        self._reading = threading.Lock()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T:
        self._thread.check_usable()
        with self._reading:
            if (item := self._thread.run(lambda _: self._peek())) is None:
                raise StopIteration
            self._next = None
            return item

    def close(self) -> None:
        """Stop reading. A thread that waits for the next item sees the end."""
        self._items = None  # asyncio closes a generator on its own loop, once it is let go
        if (reading := self._next) and not self._thread.is_inherited:
            with suppress(RuntimeError):  # the loop has closed, and has cancelled it
                reading.get_loop().call_soon_threadsafe(reading.cancel)

    __del__ = close

    async def _peek(self) -> T | None:
        """Ctrl-C cancels this, which would end the generator. So that is read by another task."""
        if (items := self._items) is None:
            return None
        reading = self._next = self._next or asyncio.ensure_future(anext(items, None))
        if self._items is None:  # another thread has closed it just now
            reading.cancel()
        await asyncio.wait([reading])
        return None if reading.cancelled() else reading.result()
