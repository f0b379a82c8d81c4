"""Keeping an object in a process of its own, and running functions on it there."""

import asyncio
import multiprocessing
import signal
import traceback
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any, TypeVar

import psutil

T = TypeVar("T")
Opener = Callable[..., AbstractAsyncContextManager[Any]]

_PATIENCE = 90
_STOP_SECONDS = 10


class ChildFailed(Exception):
    """A child process raised, exited or took too long."""


@dataclass(frozen=True)
class Child:
    process: psutil.Process
    _pipe: Connection

    async def run(
        self, job: Callable[..., Awaitable[T]], *args: object, patience: float = _PATIENCE
    ) -> T:
        """Await `job(subject, *args)` in the child, for at most `patience` seconds."""
        self._pipe.send((job, args))
        return await self._answer(patience)

    def cpu_seconds(self) -> float:
        times = self.process.cpu_times()
        return times.user + times.system

    async def _answer(self, patience: float) -> Any:
        try:
            async with asyncio.timeout(patience):
                value, error = await _receive(self._pipe)
        except TimeoutError:
            error = f"It gave no answer in {patience:g} s."
        except EOFError:
            error = "It exited."
        if error:
            raise ChildFailed(f"Process {self.process.pid} failed. {error}")
        return value


@asynccontextmanager
async def spawn(opener: Opener, *args: object) -> AsyncIterator[Child]:
    """Start a process whose subject is what `async with opener(*args)` gives."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_main, args=(theirs, opener, args), daemon=True)
    process.start()
    theirs.close()
    try:
        child = Child(psutil.Process(process.pid), ours)
        await child._answer(_PATIENCE)
        yield child
    finally:
        ours.close()  # which ends the child's loop, as this process's death would
        await asyncio.to_thread(process.join, _STOP_SECONDS)
        process.kill()
        process.join()


async def subject_of(subject: T) -> T:
    return subject


async def idle_cpu(children: list[Child], seconds: float) -> list[float]:
    """The percentage of one core that each child uses while nothing is asked of it."""
    before = [child.cpu_seconds() for child in children]
    await asyncio.sleep(seconds)
    return [
        100 * (child.cpu_seconds() - used) / seconds
        for child, used in zip(children, before, strict=True)
    ]


def _main(pipe: Connection, opener: Opener, args: tuple[object, ...]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent stops its children in order
    asyncio.run(_obey(pipe, opener, args))


async def _obey(pipe: Connection, opener: Opener, args: tuple[object, ...]) -> None:
    async with opener(*args) as subject:
        with suppress(EOFError, ConnectionError):
            pipe.send((None, None))
            while True:
                job, job_args = await _receive(pipe)
                try:
                    answer = await job(subject, *job_args), None
                except Exception:
                    answer = None, traceback.format_exc()
                pipe.send(answer)


async def _receive(pipe: Connection) -> Any:
    loop, readable = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(pipe, readable.set)
    try:
        await readable.wait()
    finally:
        loop.remove_reader(pipe)
    return pipe.recv()
