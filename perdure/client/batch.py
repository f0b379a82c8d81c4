"""A handle on one batch."""

import asyncio
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Generic, TypeVar, get_args, overload

from typing_extensions import TypeForm

from perdure.client.reply import BRIEFLY
from perdure.client.reply_monitor import hint, hint_if_no_worker
from perdure.client.typed_results import with_output_type
from perdure.core.backoff import Backoff
from perdure.core.base_record import Json
from perdure.core.errors import InputRefused, StoreUnavailable
from perdure.core.records.batch_records import BatchInfo, BatchItem, BatchProgress, ItemStatus
from perdure.core.records.limits import Limits, check_page
from perdure.core.records.lists import Page, Query
from perdure.core.records.results import OutputT, Result
from perdure.store import Store, changes
from perdure.store.jobs import batch_items, batches

T = TypeVar("T")
_POLLS, _CHECK_INTERVAL = Backoff(0.02, 0.25), 3.0


class Batch(Generic[OutputT]):
    """Any number of handles, in any processes, may follow one batch."""

    def __init__(
        self,
        store: Store,
        limits: Limits,
        info: BatchInfo,
        task_queue: str,
        output_types: Mapping[str, Any],
    ) -> None:
        self.id, self.labels = info.id, info.labels
        self._info, self._task_queue, self._output_types = info, task_queue, output_types
        self._store, self._limits = store, limits

    def __repr__(self) -> str:
        return f"<Batch {self.id!r}>"

    async def info(self) -> BatchInfo:
        """What the batch was started with, and its progress."""
        return self._info.but(progress=await self.progress())

    async def progress(self) -> BatchProgress:
        """How many items have each status, whom they need, and what those that have ended cost."""
        return await self._store.bulk.read(batches.progress, self.id)

    async def items(
        self, *, status: ItemStatus | None = None, limit: int | None = None, offset: int | str = 0
    ) -> Page[BatchItem]:
        """The batch's items as they stand, in input order, without waiting for any."""
        if status not in (None, *get_args(ItemStatus)):
            raise InputRefused(f"status is {status!r}. Use {', '.join(get_args(ItemStatus))}.")
        check_page(limit)
        query = Query(limit=limit, offset=offset)
        return await self._store.bulk.read(batches.list_items, self.id, status, query)

    async def wait(self) -> BatchProgress:
        """Wait until every item has ended."""
        check_at, pauses = time.monotonic() + 1, iter(_POLLS)
        with self._store.changes.watch(changes.ITEMS) as change:
            while True:
                try:
                    if await self._store.read(batch_items.is_done, self.id):
                        return await self.progress()
                    if time.monotonic() > check_at:
                        check_at = time.monotonic() + _CHECK_INTERVAL
                        await hint_if_no_worker(self._store, self._task_queue, "batch")
                except StoreUnavailable as error:
                    hint(f"{error} Waiting for it.")
                await change.wait_at_most(next(pauses))

    @overload
    async def results(self, output_type: None = None) -> list[Result[OutputT]]: ...
    @overload
    async def results(self, output_type: Json) -> list[Result[Any]]: ...
    @overload
    async def results(self, output_type: TypeForm[T]) -> list[Result[T]]: ...
    async def results(self, output_type: Any = None) -> list[Result[Any]]:
        """Every item's result in input order, once all have ended. A failure is not raised.

        Args:
            output_type: As for `Reply.result`.
        """
        items = None
        while items is None or not all(item.result for item in items):  # another handle may retry
            await self.wait()
            items = await self.items()
        results = []
        for result in (item.result for item in items if item.result):
            known = self._output_types.get(result.handed_to or self._info.agent)
            wanted = known if output_type is None else output_type
            results.append(await with_output_type(result, wanted, self._limits))
        return results

    async def retry_failed(self) -> int:
        """Resume the items that have failed, each from where it stopped. Returns how many.

        Where the answer was cut off, a refusal or empty, the model is told so and asked again.
        """
        return await self._store.bulk.write_durably(batches.retry_failed, self.id)

    async def cancel(self) -> None:
        """Interrupt the items that are under way, and start no more. They all count as failed."""
        await self._store.bulk.write_durably(batches.cancel, self.id)
        with suppress(TimeoutError):
            await asyncio.wait_for(self.wait(), BRIEFLY)

    async def delete(self) -> None:
        """Forget a batch that has ended, and the inputs that it holds. Its sessions stay."""
        await self._store.bulk.write(batches.remove, self.id)
