"""`batch`."""

import asyncio
import hashlib
import json
import signal
import sys
import time
from collections.abc import Sequence
from contextlib import redirect_stdout, suppress
from dataclasses import dataclass
from pathlib import Path

from perdure.cli.commands import batch_results
from perdure.cli.commands.batch_file import BatchFile, Line
from perdure.cli.commands.worker import with_worker
from perdure.cli.process.app_loading import App
from perdure.cli.process.exit_codes import Exit
from perdure.cli.process.signals import catching
from perdure.cli.terminal import prompts
from perdure.cli.terminal.batch_display import progress_bar
from perdure.cli.terminal.follow_reply import is_long_wait
from perdure.cli.terminal.screen import command, count, err
from perdure.client import Client
from perdure.client.batch import Batch
from perdure.core.errors import ConfigurationError, NotFound
from perdure.core.records.batch_records import BatchItem, BatchProgress
from perdure.core.records.session_details import SessionDetails
from perdure.core.text import clip
from perdure.in_process import connected
from perdure.plumbing.background import first_of

_FAILURES_SHOWN, _BATCHES_COMPARED = 5, 20
_ALL_AGAIN = "give a new --id to run them all."


@dataclass(frozen=True)
class BatchOptions:
    agent: str | None
    output: Path | None
    concurrency: int
    id: str | None
    retry_failed: bool
    details: SessionDetails


def preview(file: BatchFile) -> None:
    """Print what each item's agent would get."""
    for line in file.lines:
        item = {"line": line.number} | line.passed_on | {"input": line.input}
        # Accents stay as they are, since they show whether the encoding is the right one.
        text = json.dumps(item, ensure_ascii=False)
        print("".join(c if c.isprintable() else json.dumps(c)[1:-1] for c in text))
    _remark_on(file)
    err.say(f"{count(len(file.lines), 'item')}. Nothing was started.")


async def run(app: App, file: BatchFile, options: BatchOptions) -> Exit:
    agent = app.choose(options.agent).name
    _remark_on(file)
    with redirect_stdout(sys.stderr):  # what tools print must not end up among the results
        async with connected() as client:
            return await with_worker(client, app, lambda: _run(client, agent, file, options))


def _remark_on(file: BatchFile) -> None:
    for remark in file.remarks:
        err.say(remark, style="yellow")


async def _run(client: Client, agent: str, file: BatchFile, options: BatchOptions) -> Exit:
    with catching(signal.SIGINT) as ctrl_c:
        batch = await _take_up(client, agent, file.lines, options)
        if await first_of(_follow(client, batch), ctrl_c.wait()):
            err.say("The batch goes on wherever a worker runs. Run this again to take it up, or:")
            err.say(f"  {command('cancel-batch', batch.id)}", style="cyan")
            return Exit.CTRL_C
    items = await batch.items()
    batch_results.write(file, items, options.output)
    return _report(file, items, await batch.progress())


def _report(file: BatchFile, items: Sequence[BatchItem], progress: BatchProgress) -> Exit:
    """Say what is left for a person to do."""
    if progress.in_doubt:
        err.say(
            f"{count(progress.in_doubt, 'call')} may have happened. See `perdure unsettled`.",
            style="yellow",
        )
    if waiting := sum(item.result is None for item in items):
        err.say(
            f"Not ended: {count(waiting, 'item')}. See `perdure pending` and `perdure sessions "
            "--status waiting`, and then run this again."
        )
        return Exit.WAITING
    failed = [pair for pair in zip(file.lines, items, strict=True) if pair[1].status == "failed"]
    for line, item in failed[:_FAILURES_SHOWN]:
        where = f"{file.unit.capitalize()} {line.number}"
        err.say(f"{where}: {clip(item.failure or '', 300)}", style="red")
    if failed:
        err.say(f"To resume {count(len(failed), 'failed item')}, add --retry-failed.")
        return Exit.FAILED
    return Exit.WAITING if progress.in_doubt else Exit.OK


async def _take_up(
    client: Client, agent: str, lines: Sequence[Line], options: BatchOptions
) -> Batch:
    inputs = [one.input for one in lines]
    owner, labels = options.details.owner, options.details.labels

    def id_of(these: Sequence[Line]) -> str:
        # The lines' numbers are left out, so that a blank line more or less makes no new batch.
        content = json.dumps([client.task_queue, agent, owner, labels, [one[1:] for one in these]])
        return f"{agent}-{hashlib.sha256(content.encode()).hexdigest()[:12]}"

    if not (id := options.id) and not await _exists(client, id := id_of(lines)):
        # An edited file is another batch, which would run the items of the first one again.
        for earlier in await client.batches(owner=owner, labels=labels, limit=_BATCHES_COMPARED):
            size = earlier.progress.total
            if earlier.agent == agent and size < len(lines) and earlier.id == id_of(lines[:size]):
                raise ConfigurationError(
                    f"The file begins with the {count(size, 'item')} of batch {earlier.id}, which "
                    f"would run again. Take those out of it, or {_ALL_AGAIN}"
                )
        if options.output and batch_results.holds_results(options.output):
            raise ConfigurationError(
                f"{options.output} has the results of other items, and any row in both would "
                f"run again. Take such rows out and give another --output, or {_ALL_AGAIN}"
            )
    batch = await client.batch(
        agent, inputs, id=id, concurrency=options.concurrency, owner=owner, labels=labels
    )
    if options.retry_failed:
        await batch.retry_failed()
    return batch


async def _exists(client: Client, id: str) -> bool:
    with suppress(NotFound):
        return bool(await client.get_batch(id))
    return False


async def _follow(client: Client, batch: Batch) -> None:
    """Show progress until all items have ended or, with nobody at a terminal, none can go on."""

    async def watch() -> None:
        while True:
            began = time.monotonic()
            show(progress := await batch.progress())
            is_idle = progress.parked and not (progress.queued or progress.running)
            if is_idle and not prompts.can_ask() and await _is_stuck(client, batch):
                return
            await asyncio.sleep(max(0.2, 20 * (time.monotonic() - began)))

    with progress_bar(batch.id) as show:
        await first_of(batch.wait(), watch())
        show(await batch.progress())


async def _is_stuck(client: Client, batch: Batch) -> bool:
    for item in await batch.items(status="parked"):
        status = await (await client.reply(item.session)).status()
        if status != "parked" or not (status.pending or is_long_wait(status)):
            return False
    return not (await batch.progress()).running
